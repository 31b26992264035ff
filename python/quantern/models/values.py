"""A quantized linear's weight as values, for code that does not call the layer."""

import dis
import functools
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from quantern._outputs import BLOCK
from quantern.models.schemes import QuantizedLinear
from quantern.models.subclassing import mix_in
from quantern.nn import Fp8BlockLinear, ScaledLinear
from quantern.rows import dequantize


def values_of(layer: QuantizedLinear, dtype: torch.dtype) -> Tensor:
    if isinstance(layer, Fp8BlockLinear):
        scales = layer.weight_scale_inv
        return dequantize(layer._codes, scales, group_shape=(BLOCK, BLOCK), dtype=dtype)
    if isinstance(layer, ScaledLinear):
        return dequantize(layer._codes, layer.weight_scale, dtype=dtype)
    return layer.packed_weight.dequantize(dtype)


class GivesValues:
    """Its `weight` is dequantized on each use. Codes would pass for values once they are cast."""

    values_dtype: torch.dtype

    @property
    def weight(self: Any) -> Tensor:
        if self._modules:
            raise RuntimeError("the model reads the weight of a linear with an online transform")
        return values_of(self, self.values_dtype)


@functools.cache
def _children_read_by(kind: type) -> frozenset[str]:
    """Each `child` of a `child.weight` in the methods that may run once a module is built."""
    names = set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.lstrip("_").startswith(("init", "reset_")):
            steps = dis.get_instructions(inspect.unwrap(method))
            loads = (
                step.argval if step.opname == "LOAD_ATTR" else None
                for step in steps
                if step.opname != "EXTENDED_ARG"
            )
            names |= {child for child, own in itertools.pairwise(loads) if own == "weight"}
    return frozenset(filter(None, names))


def give_values_if_read(parent: Any, name: str, dtype: torch.dtype) -> None:
    layer = parent.get_submodule(name)
    if isinstance(layer, QuantizedLinear) and name in _children_read_by(parent.__class__):
        mix_in(layer, GivesValues)
        vars(layer)["values_dtype"] = dtype

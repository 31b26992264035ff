"""What linears and experts share in loading their parameters and in deriving others from them."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from quantern._outputs import BLOCK
from quantern.vllm_plugin.schemes import Stored


def refining(loader: Any, stored: Stored, fine: Stored, trim: Callable[..., Tensor]) -> Any:
    """Wraps a layer's weight loader to give it a `stored` tensor repeated into a `fine` one.

    `trim` takes that and the loader's further arguments, and returns what is to be loaded.
    """
    if stored == fine:
        return loader
    counts = [stored.rows // fine.rows, stored.columns // fine.columns]
    rows, columns = counts[::-1] if stored.transposed else counts
    function = loader.__func__

    def load(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        repeated = loaded_weight.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return function(layer, param, trim(layer, repeated, *args, **kwargs), *args, **kwargs)

    load.__dict__.update(function.__dict__)  # Models look for marks on an expert loader.
    # vLLM's record for reloading can unbind a method, but a closure would keep the layer alive.
    return MethodType(load, loader.__self__)


def _discard(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    return True


vars(_discard)["supports_moe_loading"] = True


def accept_unread(layer: torch.nn.Module, name: str) -> None:
    """The parameter is empty. A reload counts the elements that arrive to know when a layer is
    whole, and would end early on a tensor that each merged projection brings again."""
    empty = torch.nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
    set_weight_attrs(empty, {"weight_loader": _discard})
    layer.register_parameter(name, empty)


def one_for_each_block(offset: int, extent: int, step: int) -> list[int]:
    """Indices into scales for each `step` of a shard that starts `offset` into a block."""
    return [max(start, 0) // step for start in range(-offset, extent, BLOCK)]


def hold(layer: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Sets a parameter. After a reload it keeps its address, which CUDA graphs hold."""
    held = getattr(layer, name, None)
    if held is not None and all(
        getattr(held, field) == getattr(tensor, field) for field in ("shape", "dtype", "device")
    ):
        held.data.copy_(tensor)
    else:
        replace_parameter(layer, name, tensor)

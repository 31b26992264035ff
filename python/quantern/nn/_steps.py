"""Layers as steps, which a chain collects or which run at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantern import _flags
from quantern._calls import gemm_flags
from quantern._chain import (
    GEMM,
    LINEAR,
    ROW_OP,
    SCALED_GEMM,
    SCALED_LINEAR,
    UNQUANTIZED,
    WEIGHT_ONLY,
    run_step,
)
from quantern._outputs import (
    block_quantizer,
    output_dtypes,
    token_quantizer,
)
from quantern.nn.block_fp8 import Fp8BlockLinear
from quantern.nn.scaled import ScaledLinear
from quantern.nn.weight_only import WeightOnlyLinear
from quantern.options import Overlap

Linear = Fp8BlockLinear | ScaledLinear | WeightOnlyLinear | torch.nn.Linear

# Takes an op, the number of its results and its arguments, and gives the results.
AddStep = Callable[..., Sequence[Any]]


def call_now(op: Any, results: int, *arguments: Any) -> Sequence[Tensor]:
    return run_step(op, *arguments)


def _add_row_op(
    add: AddStep, prologue: tuple[Any, ...], given: tuple[Any, Any], quantizer: tuple[int, ...]
) -> tuple[Sequence[Any], Any]:
    """Gives the values or the quantizer's results, and any sum."""
    *tensors, prologue_flags = prologue
    *grid, flags = quantizer
    count = len(output_dtypes(flags)) or 1
    has_sum = tensors[1] is not None and bool(prologue_flags & _flags.RMS_NORM)
    results = add(ROW_OP, count + has_sum, *tensors, None, *given, *grid, flags + prologue_flags)
    return results[:count], results[count] if has_sum else None


def add_prologue(add: AddStep, prologue: tuple[Any, ...]) -> tuple[Any, Any]:
    """Gives the values, and any sum. `prologue` is as for `feed`."""
    (values,), summed = _add_row_op(add, prologue, (None, None), (0, 0, 0, 0))
    return values, summed


def feed(
    add: AddStep, prologue: tuple[Any, ...], linear: Linear, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Adds a prologue, any quantizer of `linear`, and its GEMM. Gives the output, and any sum.

    `prologue` is x, a residual or the up values, the weight, eps and its flags.
    """
    if isinstance(linear, WeightOnlyLinear | torch.nn.Linear):
        values, summed = add_prologue(add, prologue)
        return add_linear(add, linear, values), summed
    output = gemm_flags(Overlap.NONE) + _flags.OUTPUT_DTYPES[dtype]
    if isinstance(linear, ScaledLinear):
        scale, zero_point, *weights = linear.operands()
        options = token_quantizer(linear.code_dtype, linear.static, linear.zero_points)
        (codes, *found), summed = _add_row_op(add, prologue, (scale, zero_point), options)
        scales = (*found, None)[:2] if found else (scale, zero_point)
        return add(SCALED_GEMM, 1, codes, *scales, *weights, output)[0], summed
    options = block_quantizer(linear.k_offset, linear.power_of_two_scales)
    quantized, summed = _add_row_op(add, prologue, (None, None), options)
    return add(GEMM, 1, *quantized, *linear.operands(), output)[0], summed


def add_linear(add: AddStep, layer: Linear, x: Any) -> Any:
    if isinstance(layer, torch.nn.Linear):
        weights = (None if part is None else part.detach() for part in (layer.weight, layer.bias))
        return add(UNQUANTIZED, 1, x, *weights, gemm_flags(Overlap.NONE))[0]
    if isinstance(layer, WeightOnlyLinear | ScaledLinear):
        op = SCALED_LINEAR if isinstance(layer, ScaledLinear) else WEIGHT_ONLY
        return add(op, 1, x, *layer.operands(), gemm_flags(Overlap.NONE))[0]
    flags = gemm_flags(Overlap.NONE, layer.power_of_two_scales)
    return add(LINEAR, 1, x, *layer.operands(), flags)[0]

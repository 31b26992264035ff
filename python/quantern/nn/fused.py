"""Layers of several kernels, which they fuse and overlap without torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from quantern import _flags
from quantern._chain import (
    CHAIN,
    GEMM,
    LINEAR,
    ROW_OP,
    SCALED_GEMM,
    SCALED_LINEAR,
    WEIGHT_ONLY,
    Chain,
    run_step,
)
from quantern._outputs import (
    block_quantizer,
    check_activation_dtype,
    output_dtypes,
    token_quantizer,
)
from quantern.nn.block_fp8 import Fp8BlockLinear
from quantern.nn.scaled import ScaledLinear
from quantern.nn.weight_only import WeightOnlyLinear
from quantern.ops import gemm_flags
from quantern.options import Overlap

Linear = Fp8BlockLinear | ScaledLinear | WeightOnlyLinear

_ACTIVATIONS = {"silu": _flags.SILU_MUL, "gelu": _flags.GELU_MUL, "gelu_tanh": _flags.GELU_TANH_MUL}

# Takes an op, the number of its results and its arguments, and gives the results.
_AddStep = Callable[..., Sequence[Any]]


def _call_now(op: Any, results: int, *arguments: Any) -> Sequence[Tensor]:
    return run_step(op, *arguments)


def _add_row_op(
    add: _AddStep, prologue: tuple[Any, ...], given: tuple[Any, Any], quantizer: tuple[int, ...]
) -> tuple[Sequence[Any], Any]:
    """Gives the values or the quantizer's results, and any sum."""
    *tensors, prologue_flags = prologue
    *grid, flags = quantizer
    count, has_sum = len(output_dtypes(flags)) or 1, tensors[1] is not None
    results = add(ROW_OP, count + has_sum, *tensors, None, *given, *grid, flags + prologue_flags)
    return results[:count], results[count] if has_sum else None


def _feed(
    add: _AddStep, prologue: tuple[Any, ...], linear: Linear, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Adds a prologue, any quantizer of `linear`, and its GEMM. Gives the output, and any sum.

    `prologue` is x, the residual, the weight, eps and its flags.
    """
    if isinstance(linear, WeightOnlyLinear):
        (values,), summed = _add_row_op(add, prologue, (None, None), (0, 0, 0, 0))
        return _add_layer(add, linear, values, summed, dtype)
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


class _Fused(torch.nn.Module):
    def add_steps(
        self, add: _AddStep, x: Any, residual: Any, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        """Gives the output, and the residual after any norm has added to it."""
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With `residual`, each norm takes its input plus that; the last sum is returned too."""
        check_activation_dtype("x has dtype", x.dtype)
        chain = None if torch.compiler.is_compiling() else Chain()  # The pass makes longer ones.
        out, summed = self.add_steps(chain.add if chain else _call_now, x, residual, x.dtype)
        if residual is not None and summed is residual:
            raise ValueError("residual is given, expected a NormLinear among the layers to add it")
        if chain:
            kept = [out] if residual is None else [summed, out]
            *sums, out = CHAIN(chain.inputs, chain.program(kept))
            summed = sums[0] if sums else None
        return out if residual is None else (out, summed)


def _add_layer(
    add: _AddStep, layer: Any, x: Any, residual: Any, dtype: torch.dtype
) -> tuple[Any, Any]:
    if isinstance(layer, _Fused):
        return layer.add_steps(add, x, residual, dtype)
    if isinstance(layer, WeightOnlyLinear | ScaledLinear):
        op = SCALED_LINEAR if isinstance(layer, ScaledLinear) else WEIGHT_ONLY
        return add(op, 1, x, *layer.operands(), gemm_flags(Overlap.NONE))[0], residual
    flags = gemm_flags(Overlap.NONE, layer.power_of_two_scales)
    return add(LINEAR, 1, x, *layer.operands(), flags)[0], residual


class NormLinear(_Fused):
    """`linear(rms_norm(x, weight, eps))`. It shares `weight` and `linear` with their owners."""

    weight: Tensor

    def __init__(
        self,
        weight: Tensor,
        linear: Linear,
        eps: float = 1e-6,
        *,
        unit_offset: bool = False,
    ) -> None:
        super().__init__()
        if weight.shape != (linear.in_features,):
            raise ValueError(
                f"weight has shape {list(weight.shape)}, expected [{linear.in_features}]"
            )
        if isinstance(linear, Fp8BlockLinear) and linear.k_offset:
            raise ValueError(
                f"linear has k_offset {linear.k_offset}, expected whole rows for a norm"
            )
        self.register_buffer("weight", weight.detach())
        self.linear = linear
        self.eps = eps
        self.unit_offset = unit_offset

    def add_steps(
        self, add: _AddStep, x: Any, residual: Any, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        flags = _flags.RMS_NORM + (_flags.UNIT_OFFSET if self.unit_offset else 0)
        return _feed(add, (x, residual, self.weight, self.eps, flags), self.linear, dtype)


class GatedMlp(_Fused):
    """`down(activation(gate) * up)`, where `gate_up` gives the gate and then the up values.

    With a NormLinear as `gate_up`, the layer starts at the norm and takes a residual.
    """

    def __init__(
        self,
        gate_up: Linear | NormLinear,
        down: Linear,
        activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}, expected {', '.join(_ACTIVATIONS)}")
        width = (gate_up.linear if isinstance(gate_up, NormLinear) else gate_up).out_features
        if width != 2 * down.in_features:
            raise ValueError(f"gate_up has {width} outputs, expected {2 * down.in_features}")
        self.gate_up = gate_up
        self.down = down
        self.activation = activation

    def add_steps(
        self, add: _AddStep, x: Any, residual: Any, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        both, residual = _add_layer(add, self.gate_up, x, residual, dtype)
        flags = _ACTIVATIONS[self.activation]
        return _feed(add, (both, None, None, None, flags), self.down, dtype)[0], residual


class FusedSequence(_Fused):
    """Linears, NormLinears and GatedMlps in turn, such as all that lies between two attentions."""

    def __init__(self, *layers: Linear | NormLinear | GatedMlp) -> None:
        super().__init__()
        if not layers or not all(isinstance(layer, Linear | _Fused) for layer in layers):
            names = [type(layer).__name__ for layer in layers]
            raise ValueError(f"layers is {names}, expected one or more of Quantern's")
        self.layers = torch.nn.ModuleList(layers)

    def add_steps(
        self, add: _AddStep, x: Any, residual: Any, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        for layer in self.layers:
            x, residual = _add_layer(add, layer, x, residual, dtype)
        return x, residual

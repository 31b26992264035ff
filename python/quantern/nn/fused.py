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
from quantern._outputs import BLOCK, output_dtypes, token_quantizer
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


def _operands(linear: Fp8BlockLinear) -> tuple[Any, ...]:
    buffers = linear._buffers  # Module.__getattr__ would add a microsecond each.
    weights = buffers["weight"], buffers["weight_scale_inv"], buffers["bias"]
    return *weights, linear.n_offset, linear.k_offset


def _feed(
    add: _AddStep, prologue: tuple[Any, ...], flags: int, linear: Linear, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Adds a prologue, any quantizer of `linear`, and its GEMM. Gives the output, and any sum.

    `prologue` is x, the residual, the weight and eps.
    """

    def row_op(*quantizer: Any) -> tuple[Sequence[Any], Any]:
        """Takes the op's arguments from `given` on."""
        count = len(output_dtypes(quantizer[-1])) or 1
        results = add(
            ROW_OP,
            count + (prologue[1] is not None),
            *prologue,
            None,
            *quantizer[:-1],
            quantizer[-1] + flags,
        )
        return results[:count], None if prologue[1] is None else results[count]

    if isinstance(linear, WeightOnlyLinear):
        (values,), summed = row_op(None, None, 0, 0, 0, 0)
        return _add_layer(add, linear, values, summed, dtype)
    output = gemm_flags(Overlap.NONE) + _flags.OUTPUT_DTYPES[dtype]
    if isinstance(linear, ScaledLinear):
        scale, zero_point, *weights = linear.operands()
        options = token_quantizer(linear.code_dtype, linear.static, linear.zero_points)
        (codes, *found), summed = row_op(scale, zero_point, *options)
        scales = (*found, None)[:2] if found else (scale, zero_point)
        return add(SCALED_GEMM, 1, codes, *scales, *weights, output)[0], summed
    options = (1, BLOCK, linear.k_offset, _flags.for_linear(linear.power_of_two_scales))
    quantized, summed = row_op(None, None, *options)
    return add(GEMM, 1, *quantized, *_operands(linear), output)[0], summed


class _Fused(torch.nn.Module):
    def add_steps(
        self, add: _AddStep, x: Any, residual: Any, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        """Gives the output, and the residual after any norm has added to it."""
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With `residual`, each norm takes its input plus that; the last sum is returned too."""
        if x.dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"x has dtype {x.dtype}, expected torch.bfloat16 or torch.float16")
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
    return add(LINEAR, 1, x, *_operands(layer), flags)[0], residual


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
        return _feed(add, (x, residual, self.weight, self.eps), flags, self.linear, dtype)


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
        return _feed(add, (both, None, None, None), flags, self.down, dtype)[0], residual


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

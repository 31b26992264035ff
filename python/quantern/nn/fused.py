"""Layers of several kernels, which they fuse and overlap without torch.compile."""

from typing import Any, Literal

import torch
from torch import Tensor

from quantern import _flags
from quantern._chain import (
    CHAIN,
    Chain,
)
from quantern._gradients import call
from quantern._outputs import (
    check_activation_dtype,
)
from quantern.nn._steps import AddStep, Linear, add_linear, call_now, feed
from quantern.nn.block_fp8 import Fp8BlockLinear

_ACTIVATIONS = {"silu": _flags.SILU_MUL, "gelu": _flags.GELU_MUL, "gelu_tanh": _flags.GELU_TANH_MUL}


class _Fused(torch.nn.Module):
    def add_steps(self, add: AddStep, x: Any, residual: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        """Gives the output, and the residual after any norm has added to it."""
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With `residual`, each norm takes its input plus that; the last sum is returned too."""
        check_activation_dtype("x has dtype", x.dtype)
        chain = None if torch.compiler.is_compiling() else Chain()  # The pass makes longer ones.
        out, summed = self.add_steps(chain.add if chain else call_now, x, residual, x.dtype)
        if residual is not None and summed is residual:
            raise ValueError("residual is given, expected a NormLinear among the layers to add it")
        if chain:
            kept = [out] if residual is None else [summed, out]
            *sums, out = call(CHAIN, chain.inputs, chain.program(kept))
            summed = sums[0] if sums else None
        return out if residual is None else (out, summed)


def _add_layer(
    add: AddStep, layer: Any, x: Any, residual: Any, dtype: torch.dtype
) -> tuple[Any, Any]:
    if isinstance(layer, _Fused):
        return layer.add_steps(add, x, residual, dtype)
    return add_linear(add, layer, x), residual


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

    def add_steps(self, add: AddStep, x: Any, residual: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        flags = _flags.RMS_NORM + (_flags.UNIT_OFFSET if self.unit_offset else 0)
        return feed(add, (x, residual, self.weight, self.eps, flags), self.linear, dtype)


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

    def add_steps(self, add: AddStep, x: Any, residual: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        both, residual = _add_layer(add, self.gate_up, x, residual, dtype)
        flags = _ACTIVATIONS[self.activation]
        return feed(add, (both, None, None, None, flags), self.down, dtype)[0], residual


class FusedSequence(_Fused):
    """Linears, NormLinears and GatedMlps in turn, such as all that lies between two attentions."""

    def __init__(self, *layers: Linear | NormLinear | GatedMlp) -> None:
        super().__init__()
        if not layers or not all(isinstance(layer, Linear | _Fused) for layer in layers):
            names = [type(layer).__name__ for layer in layers]
            raise ValueError(f"layers is {names}, expected one or more of Quantern's")
        self.layers = torch.nn.ModuleList(layers)

    def add_steps(self, add: AddStep, x: Any, residual: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        for layer in self.layers:
            x, residual = _add_layer(add, layer, x, residual, dtype)
        return x, residual

"""Layers of several kernels, which they fuse and overlap without torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from quantern import _flags
from quantern._chain import CHAIN, GEMM, LINEAR, ROW_OP, Chain
from quantern._outputs import BLOCK
from quantern.nn.linear import Fp8BlockLinear
from quantern.ops import gemm_flags
from quantern.options import Overlap

_ACTIVATIONS = {"silu": _flags.SILU_MUL, "gelu": _flags.GELU_MUL, "gelu_tanh": _flags.GELU_TANH_MUL}

# Takes an op, the number of its results and its arguments, and gives the results.
_AddStep = Callable[..., Sequence[Any]]


def _call_now(op: Any, results: int, *arguments: Any) -> Sequence[Tensor]:
    return op(*arguments) if op is ROW_OP else [op(*arguments)]


def _operands(linear: Fp8BlockLinear) -> tuple[Any, ...]:
    buffers = linear._buffers  # Module.__getattr__ would add a microsecond each.
    weights = buffers["weight"], buffers["weight_scale_inv"], buffers["bias"]
    return *weights, linear.n_offset, linear.k_offset


def _feed(
    add: _AddStep, prologue: tuple[Any, ...], flags: int, linear: Fp8BlockLinear, dtype: torch.dtype
) -> list[Any]:
    """Adds a prologue that quantizes for `linear`, and its GEMM. Gives any sum, then the output.

    `prologue` is x, the residual, the weight and eps.
    """
    flags += _flags.for_linear(linear.power_of_two_scales)
    results = 2 if prologue[1] is None else 3
    grid = (1, BLOCK, linear.k_offset)
    codes, scales, *sums = add(ROW_OP, results, *prologue, None, None, None, *grid, flags)
    flags = gemm_flags(Overlap.NONE) + (_flags.FLOAT16_OUTPUT if dtype == torch.float16 else 0)
    return [*sums, *add(GEMM, 1, codes, scales, *_operands(linear), flags)]


class _Fused(torch.nn.Module):
    def add_steps(self, add: _AddStep, x: Tensor, residual: Tensor | None) -> list[Any]:
        """Gives the sum with any residual, and then the output."""
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With `residual`, also return `x + residual`, which is what the norm then takes."""
        if x.dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"x has dtype {x.dtype}, expected torch.bfloat16 or torch.float16")
        results: list[Tensor]
        if torch.compiler.is_compiling():  # The pass chains the steps, and their neighbours too.
            results = self.add_steps(_call_now, x, residual)
        else:
            chain = Chain()
            kept = self.add_steps(chain.add, x, residual)
            results = CHAIN(chain.inputs, chain.program(kept))
        return results[0] if residual is None else (results[1], results[0])


class NormLinear(_Fused):
    """`linear(rms_norm(x, weight, eps))`. It shares `weight` and `linear` with their owners."""

    weight: Tensor

    def __init__(
        self,
        weight: Tensor,
        linear: Fp8BlockLinear,
        eps: float = 1e-6,
        *,
        unit_offset: bool = False,
    ) -> None:
        super().__init__()
        if weight.shape != (linear.in_features,):
            raise ValueError(
                f"weight has shape {list(weight.shape)}, expected [{linear.in_features}]"
            )
        if linear.k_offset:
            raise ValueError(
                f"linear has k_offset {linear.k_offset}, expected whole rows for a norm"
            )
        self.register_buffer("weight", weight.detach())
        self.linear = linear
        self.eps = eps
        self.unit_offset = unit_offset

    def add_steps(self, add: _AddStep, x: Tensor, residual: Tensor | None) -> list[Any]:
        flags = _flags.RMS_NORM + (_flags.UNIT_OFFSET if self.unit_offset else 0)
        return _feed(add, (x, residual, self.weight, self.eps), flags, self.linear, x.dtype)


class GatedMlp(_Fused):
    """`down(activation(gate) * up)`, where `gate_up` gives the gate and then the up values.

    With a NormLinear as `gate_up`, the layer starts at the norm and takes a residual.
    """

    def __init__(
        self,
        gate_up: Fp8BlockLinear | NormLinear,
        down: Fp8BlockLinear,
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

    def add_steps(self, add: _AddStep, x: Tensor, residual: Tensor | None) -> list[Any]:
        first = self.gate_up
        if isinstance(first, NormLinear):
            *sums, both = first.add_steps(add, x, residual)
        elif residual is None:
            flags = gemm_flags(Overlap.NONE, first.power_of_two_scales)
            *sums, both = add(LINEAR, 1, x, *_operands(first), flags)
        else:
            raise ValueError("residual is given, expected a NormLinear as gate_up to add it")
        flags = _ACTIVATIONS[self.activation]
        return [*sums, *_feed(add, (both, None, None, None), flags, self.down, x.dtype)]

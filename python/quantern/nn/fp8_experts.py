"""Experts with FP8 weights."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from quantern._outputs import BLOCK, ceil_div
from quantern.nn._experts import Experts, sizes_of
from quantern.nn._stored import K_STEP, converted_as_bits
from quantern.nn.block_fp8 import Fp8BlockLinear
from quantern.nn.scaled import ScaledLinear
from quantern.rows import quantize_block_fp8, quantize_channels
from quantern.weight_only.packed import FP8

if TYPE_CHECKING:
    from typing_extensions import Self


class Fp8Experts(Experts):
    """SwiGLU experts with FP8 weights, which quantize their BF16 or FP16 input.

    The state is `gate_up_proj` [E, 2I, H], `down_proj` [E, H, I], and for each an FP32
    `…_scale_inv` of 128x128 blocks or, if `per_channel`, a `…_scale` [E, N, 1].

    Args:
        shared_experts: The last so many of `experts` take every token, with a weight of 1.
        expert_map: int32, for each id its place among these experts, or -1 if it lives elsewhere.
        intermediate_offset: Where a tensor-parallel shard starts within its first scale block.
    """

    gate_up_proj: Tensor
    down_proj: Tensor

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        per_channel: bool = False,
        shared_experts: int = 0,
        expert_map: Tensor | None = None,
        intermediate_offset: int = 0,
        power_of_two_scales: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(experts, hidden_size, intermediate_size, shared_experts, expert_map)
        self.per_channel = per_channel
        self.intermediate_offset = intermediate_offset
        self.power_of_two_scales = power_of_two_scales
        self._names = _fp8_names(per_channel)
        hidden_blocks = ceil_div(hidden_size, BLOCK)
        blocks = ceil_div(intermediate_offset + intermediate_size, BLOCK)
        shapes = (
            (2 * intermediate_size, hidden_size),
            (2 * intermediate_size, 1) if per_channel else (2 * blocks, hidden_blocks),
            (hidden_size, intermediate_size),
            (hidden_size, 1) if per_channel else (hidden_blocks, blocks),
        )
        for name, shape, dtype in zip(self._names, shapes, (FP8, torch.float32) * 2, strict=True):
            tensor = torch.empty(experts, *shape, dtype=dtype, device=device)
            # NaN, so that a layer whose scales were never loaded cannot give plausible numbers.
            self.register_buffer(name, tensor if dtype == FP8 else tensor.fill_(torch.nan))

    @classmethod
    def from_quantized(
        cls,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        **options: Any,
    ) -> Fp8Experts:
        """Wrap a checkpoint's tensors without copying them. Options are the constructor's."""
        sizes = sizes_of(gate_up, down)
        per_channel = down_scale.shape[1:2] == down.shape[1:2]
        layer = cls(*sizes, per_channel=per_channel, device="meta", **options)
        tensors = (tensor.detach() for tensor in (gate_up, gate_up_scale, down, down_scale))
        layer.load_state_dict(dict(zip(layer._names, tensors, strict=True)), assign=True)
        return layer

    @classmethod
    def from_weights(
        cls, gate_up: Tensor, down: Tensor, *, per_channel: bool = False, **options: Any
    ) -> Fp8Experts:
        """Quantize weights by rounding to nearest. Options are the constructor's."""
        layer = cls(
            *sizes_of(gate_up, down), per_channel=per_channel, device=down.device, **options
        )
        if layer.intermediate_offset:
            raise ValueError(
                f"intermediate_offset is {layer.intermediate_offset}, expected 0; see `shard`"
            )
        tensors = layer._weights()[0]
        for weight, stored, parts in ((gate_up, tensors[:2], 2), (down, tensors[2:], 1)):
            matrices = (_matrices(tensor, parts) for tensor in (weight.detach(), *stored))
            for values, own_codes, own_scales in zip(*matrices, strict=True):
                if per_channel:
                    found = quantize_channels(values)
                else:
                    found = quantize_block_fp8(
                        values, power_of_two_scales=layer.power_of_two_scales
                    )
                own_codes.copy_(found[0])
                own_scales.copy_(found[1])
        return layer

    @staticmethod
    def takes(experts: Sequence[Sequence[Any]]) -> bool:
        """Whether `from_layers` does."""
        kinds = {_kind_of(layer) for expert in experts for layer in expert}
        return len(kinds) == 1 and None not in kinds

    @classmethod
    def from_layers(cls, experts: Sequence[Sequence[Any]]) -> Fp8Experts:
        """Copy each expert's gate, up and down: block-FP8 or dynamic FP8 layers of one kind."""
        if not cls.takes(experts):
            raise ValueError("experts has other layers, expected dynamic FP8 ones without a bias")

        def scales_of(layer: Any) -> Tensor:
            is_block = isinstance(layer, Fp8BlockLinear)
            scales: Tensor = layer.weight_scale_inv if is_block else layer.weight_scale
            return scales if is_block else scales.expand(layer.out_features, 1)

        gate_up, gate_up_scale, down, down_scale = (
            torch.cat([of(layer) for expert in experts for layer in expert[parts]]).unflatten(
                0, (len(experts), -1)
            )
            for parts in (slice(2), slice(2, 3))
            for of in (operator.attrgetter("weight"), scales_of)
        )
        rounded = getattr(experts[0][0], "power_of_two_scales", False)
        return cls.from_quantized(
            gate_up, gate_up_scale, down, down_scale, power_of_two_scales=rounded
        )

    def layers_of(self, expert: int) -> list[Fp8BlockLinear | ScaledLinear]:
        """Its gate, up and down, on views of these tensors."""
        gate_up, gate_up_scale, down, down_scale = (stack[expert] for stack in self._weights()[0])
        pairs = [*zip(gate_up.chunk(2), gate_up_scale.chunk(2), strict=True), (down, down_scale)]
        if self.per_channel:
            return [ScaledLinear.from_quantized(*pair) for pair in pairs]
        offsets = ("n_offset", "n_offset", "k_offset")
        return [
            Fp8BlockLinear.from_quantized(
                weight,
                scales,
                None,
                power_of_two_scales=self.power_of_two_scales,
                **{offset: self.intermediate_offset},
            )
            for (weight, scales), offset in zip(pairs, offsets, strict=True)
        ]

    def shard(self, start: int, stop: int) -> Fp8Experts:
        """Copy intermediate channels `start` to `stop`. The shards' outputs are to be summed."""
        if not 0 <= start < stop <= self.intermediate_size or start % K_STEP or stop % K_STEP:
            raise ValueError(
                f"start and stop are {start} and {stop}, expected rising multiples of {K_STEP}"
                f" from 0 to {self.intermediate_size}"
            )
        gate_up, gate_up_scale, down, down_scale = self._weights()[0]
        first, end = self.intermediate_offset + start, self.intermediate_offset + stop
        own = slice(start, stop)
        blocks = own if self.per_channel else slice(first // BLOCK, ceil_div(end, BLOCK))

        def halves(tensor: Tensor, rows: slice) -> Tensor:
            return torch.cat([half[:, rows] for half in tensor.chunk(2, 1)], 1)

        return self.from_quantized(
            halves(gate_up, own),
            halves(gate_up_scale, blocks),
            down[:, :, own].clone(),
            (down_scale if self.per_channel else down_scale[:, :, blocks]).clone(),
            shared_experts=self.shared_experts,
            expert_map=self.expert_map,
            intermediate_offset=0 if self.per_channel else first % BLOCK,
            power_of_two_scales=self.power_of_two_scales,
        )

    def _weights(self) -> tuple[tuple[Any, ...], list[int]]:
        buffers = self._buffers  # Module.__getattr__ would add a microsecond each.
        return tuple(buffers[name] for name in self._names), [self.intermediate_offset]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(lambda tensor: converted_as_bits(fn, tensor), recurse)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Refuse weights that loading would cast silently, and widen 16-bit scales."""
        for weight_name, scale_name in (self._names[:2], self._names[2:]):
            weight, scale = (
                state_dict.get(prefix + weight_name),
                state_dict.get(prefix + scale_name),
            )
            if weight is not None and weight.dtype != FP8:
                raise ValueError(
                    f"{prefix}{weight_name} has dtype {weight.dtype}, expected {FP8};"
                    " Fp8Experts.from_weights quantizes them"
                )
            if weight is not None and scale is None:
                raise ValueError(f"{prefix}{weight_name} comes without its {prefix}{scale_name}")
            if scale is not None:
                if not scale.is_floating_point():
                    raise ValueError(
                        f"{prefix}{scale_name} has dtype {scale.dtype}, expected a float type"
                    )
                state_dict[prefix + scale_name] = scale.float()
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _kind_of(layer: Any) -> tuple[type, bool] | None:
    if layer.bias is not None:
        return None
    if isinstance(layer, Fp8BlockLinear) and not (layer.n_offset or layer.k_offset):
        return Fp8BlockLinear, layer.power_of_two_scales
    is_dynamic = isinstance(layer, ScaledLinear) and layer.code_dtype == FP8 and not layer.static
    return (ScaledLinear, False) if is_dynamic else None


def _fp8_names(per_channel: bool) -> tuple[str, ...]:
    suffix = "_scale" if per_channel else "_scale_inv"
    return "gate_up_proj", f"gate_up_proj{suffix}", "down_proj", f"down_proj{suffix}"


def _matrices(stacked: Tensor, parts: int) -> Iterator[Tensor]:
    return (part for expert in stacked for part in expert.chunk(parts))

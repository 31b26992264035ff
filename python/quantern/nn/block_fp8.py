"""The block-FP8 linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantern._calls import gemm_flags
from quantern._chain import LINEAR
from quantern._gradients import call
from quantern._outputs import BLOCK, ceil_div
from quantern.nn._merging import check_alike, check_whole_blocks, joined_bias, rows_of, split_rows
from quantern.nn._stored import K_STEP, StoredLinear
from quantern.options import Overlap
from quantern.rows import quantize_block_fp8


class Fp8BlockLinear(StoredLinear):
    """A linear layer with FP8 weights in 128x128 blocks, as Qwen3 and DeepSeek-V3 store them.

    Its state is `weight` (float8_e4m3fn), `weight_scale_inv` (FP32 multipliers) and perhaps `bias`.
    It takes BF16 or FP16 input, which it quantizes in groups of 128.

    Args:
        dtype: That of the bias, and so of the input if there is a bias.
        power_of_two_scales: Round activation scales up to powers of two (`scale_fmt` ue8m0).
        n_offset, k_offset: Where a tensor-parallel shard starts within its first scale block.
    """

    weight_scale_inv: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        power_of_two_scales: bool = False,
        n_offset: int = 0,
        k_offset: int = 0,
    ) -> None:
        blocks = (ceil_div(n_offset + out_features, BLOCK), ceil_div(k_offset + in_features, BLOCK))
        shapes = {"weight_scale_inv": blocks}
        super().__init__(
            in_features, out_features, bias, device, dtype, torch.float8_e4m3fn, shapes
        )
        self.power_of_two_scales = power_of_two_scales
        self.n_offset = n_offset
        self.k_offset = k_offset

    @classmethod
    def from_quantized(
        cls, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Fp8BlockLinear:
        """Wrap a checkpoint's tensors without copying the weight. Options are the constructor's."""
        tensors = {"weight": weight, "weight_scale_inv": weight_scale_inv, "bias": bias}
        return cls._wrapping(tensors, **options)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, **options: Any) -> Fp8BlockLinear:
        """Quantize `linear` by rounding to nearest. Options are the constructor's."""
        power_of_two_scales = options.get("power_of_two_scales", False)
        codes, scales = quantize_block_fp8(linear.weight, power_of_two_scales=power_of_two_scales)
        bias = None if linear.bias is None else linear.bias.clone()
        return cls.from_quantized(codes, scales, bias, **options)

    @classmethod
    def merge(cls, *layers: Fp8BlockLinear) -> Fp8BlockLinear:
        """Join layers that take the same input, such as q, k and v, along their outputs.

        Their weights move into the new layer, and they go on working on views of it.
        """
        check_alike(cls, layers, "in_features", "k_offset", "power_of_two_scales")
        check_whole_blocks([(layer.n_offset, layer.out_features) for layer in layers])
        first = layers[0]
        merged = cls.from_quantized(
            torch.cat([layer._codes for layer in layers]),
            torch.cat([layer.weight_scale_inv for layer in layers]),
            joined_bias(layers),
            power_of_two_scales=first.power_of_two_scales,
            n_offset=first.n_offset,
            k_offset=first.k_offset,
        )
        weights = merged.weight.split([layer.out_features for layer in layers])
        scales = merged.weight_scale_inv.split([len(layer.weight_scale_inv) for layer in layers])
        for layer, weight, scale in zip(layers, weights, scales, strict=True):
            layer.weight, layer.weight_scale_inv = weight, scale
        return merged

    def split(self, widths: Sequence[int]) -> list[Fp8BlockLinear]:
        """Undo `merge`. The parts work on views of this layer's tensors."""
        parts = []
        for rows in split_rows(self, widths):
            first, end = self.n_offset + rows.start, self.n_offset + rows.stop
            parts.append(
                self.from_quantized(
                    self._codes[rows],
                    self.weight_scale_inv[first // BLOCK : ceil_div(end, BLOCK)],
                    rows_of(self.bias, rows),
                    power_of_two_scales=self.power_of_two_scales,
                    n_offset=first % BLOCK,
                    k_offset=self.k_offset,
                )
            )
        return parts

    def shard(self, dim: int, start: int, stop: int) -> Fp8BlockLinear:
        """Copy output channels (`dim` 0) or input features (`dim` 1) `start` to `stop`.

        The shard keeps the scales of the blocks that it cuts. Of shards along the input, whose
        outputs are summed, only the one that starts at 0 keeps the bias.
        """
        if dim not in (0, 1):
            raise ValueError(f"dim is {dim}, expected 0 or 1")
        step, extent = (K_STEP if dim else 1), self._codes.shape[dim]
        if not 0 <= start < stop <= extent or start % step or stop % step:
            raise ValueError(
                f"start and stop are {start} and {stop}, expected rising multiples of {step}"
                f" from 0 to {extent}"
            )
        offsets = [self.n_offset, self.k_offset]
        first_block = (offsets[dim] + start) // BLOCK
        blocks = ceil_div(offsets[dim] + stop, BLOCK) - first_block
        offsets[dim] = (offsets[dim] + start) % BLOCK
        bias = None
        if self.bias is not None and (dim == 0 or start == 0):
            bias = (self.bias if dim else self.bias[start:stop]).clone()
        return self.from_quantized(
            self._codes.narrow(dim, start, stop - start).clone(),
            self.weight_scale_inv.narrow(dim, first_block, blocks).clone(),
            bias,
            power_of_two_scales=self.power_of_two_scales,
            n_offset=offsets[0],
            k_offset=offsets[1],
        )

    def operands(self) -> tuple[Any, ...]:
        """The arguments of the op, between its input and its flags."""
        buffers = self._buffers  # Module.__getattr__ would add a microsecond each.
        weights = buffers["weight"], buffers["weight_scale_inv"], buffers["bias"]
        return *weights, self.n_offset, self.k_offset

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = call(
            LINEAR, x, *self.operands(), gemm_flags(Overlap.NONE, self.power_of_two_scales)
        )
        return out

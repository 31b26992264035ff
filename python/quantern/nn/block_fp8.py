"""The block-FP8 linear layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantern._outputs import BLOCK, ceil_div
from quantern.nn._merging import check_alike, joined_bias
from quantern.ops import block_fp8_linear
from quantern.rows import quantize_block_fp8

_K_STEP = 16


class Fp8BlockLinear(torch.nn.Module):
    """A linear layer with FP8 weights in 128x128 blocks, as Qwen3 and DeepSeek-V3 store them.

    Its state is `weight` (float8_e4m3fn), `weight_scale_inv` (FP32 multipliers) and perhaps `bias`.
    It takes BF16 or FP16 input, which it quantizes in groups of 128.

    Args:
        dtype: That of the bias, and so of the input if there is a bias.
        power_of_two_scales: Round activation scales up to powers of two (`scale_fmt` ue8m0).
        n_offset, k_offset: Where a tensor-parallel shard starts within its first scale block.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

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
        super().__init__()
        if in_features <= 0 or in_features % _K_STEP:
            raise ValueError(f"in_features is {in_features}, expected a positive multiple of 16")
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"dtype is {dtype}, expected torch.bfloat16 or torch.float16")
        self.in_features = in_features
        self.out_features = out_features
        self.power_of_two_scales = power_of_two_scales
        self.n_offset = n_offset
        self.k_offset = k_offset

        blocks = (ceil_div(n_offset + out_features, BLOCK), ceil_div(k_offset + in_features, BLOCK))
        codes = torch.empty(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        # NaN, so that a layer whose scales were never loaded cannot give plausible numbers.
        scales = torch.full(blocks, torch.nan, dtype=torch.float32, device=device)
        self.register_buffer("weight", codes)
        self.register_buffer("weight_scale_inv", scales)
        zeros = torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        self.register_buffer("bias", zeros)

    @classmethod
    def from_quantized(
        cls, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Fp8BlockLinear:
        """Wrap a checkpoint's tensors without copying the weight. Options are the constructor's."""
        if weight.dim() != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, expected 2 dimensions")
        state = {"weight": weight, "weight_scale_inv": weight_scale_inv}
        if bias is not None:
            state["bias"] = bias
            if bias.dtype == torch.float16:
                options.setdefault("dtype", bias.dtype)
        layer = cls(weight.shape[1], weight.shape[0], bias is not None, device="meta", **options)
        layer.load_state_dict({name: value.detach() for name, value in state.items()}, assign=True)
        return layer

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
        check_alike(layers, "in_features", "k_offset", "power_of_two_scales")
        first, end = layers[0], layers[0].n_offset
        for index, layer in enumerate(layers):
            if index and (end % BLOCK or layer.n_offset):
                raise ValueError(
                    f"layer {index} would start inside a block of scales, expected the layers"
                    f" before it to end at a multiple of {BLOCK}"
                )
            end += layer.out_features
        merged = cls.from_quantized(
            torch.cat([layer.weight for layer in layers]),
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

    def shard(self, dim: int, start: int, stop: int) -> Fp8BlockLinear:
        """Copy output channels (`dim` 0) or input features (`dim` 1) `start` to `stop`.

        The shard keeps the scales of the blocks that it cuts. Of shards along the input, whose
        outputs are summed, only the one that starts at 0 keeps the bias.
        """
        if dim not in (0, 1):
            raise ValueError(f"dim is {dim}, expected 0 or 1")
        step, extent = (_K_STEP if dim else 1), self.weight.shape[dim]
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
            self.weight.narrow(dim, start, stop - start).clone(),
            self.weight_scale_inv.narrow(dim, first_block, blocks).clone(),
            bias,
            power_of_two_scales=self.power_of_two_scales,
            n_offset=offsets[0],
            k_offset=offsets[1],
        )

    def forward(self, x: Tensor) -> Tensor:
        # Module.__getattr__ would add a microsecond to each eager call.
        buffers: dict[str, Any] = self._buffers
        return block_fp8_linear(
            x,
            buffers["weight"],
            buffers["weight_scale_inv"],
            buffers["bias"],
            power_of_two_scales=self.power_of_two_scales,
            n_offset=self.n_offset,
            k_offset=self.k_offset,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features},"
            f" bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fp8BlockLinear:
        """Move codes and scales as integers, which `model.half()` and its kin leave alone."""

        def convert(tensor: Tensor) -> Tensor:
            if tensor is self.bias:
                return fn(tensor)
            bits = tensor.view(torch.uint8 if tensor is self.weight else torch.int32)
            return fn(bits).view(tensor.dtype)

        super()._apply(convert, recurse)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Refuse a weight that loading would cast silently, and widen 16-bit scales."""
        weight = state_dict.get(f"{prefix}weight")
        scales = state_dict.get(f"{prefix}weight_scale_inv")
        if weight is not None and weight.dtype != torch.float8_e4m3fn:
            raise ValueError(
                f"{prefix}weight has dtype {weight.dtype}, expected torch.float8_e4m3fn;"
                " Fp8BlockLinear.from_linear quantizes a layer"
            )
        if weight is not None and scales is None:
            raise ValueError(f"{prefix}weight comes without its {prefix}weight_scale_inv")
        if scales is not None:
            if not scales.is_floating_point():
                raise ValueError(
                    f"{prefix}weight_scale_inv has dtype {scales.dtype}, expected a float type"
                )
            state_dict[f"{prefix}weight_scale_inv"] = scales.float()
        if self.bias is not None and f"{prefix}bias" in state_dict:
            state_dict[f"{prefix}bias"] = state_dict[f"{prefix}bias"].to(self.bias.dtype)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

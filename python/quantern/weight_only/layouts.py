"""The layouts of checkpoints, each with the fields of its `quantization_config`."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantern._outputs import BLOCK, WHOLE, ceil_div
from quantern.rows import quantize_block_fp8, quantize_channels
from quantern.weight_only.checks import (
    FLOATS,
    check_bits,
    check_tensor,
    column_order,
    group_count,
)
from quantern.weight_only.packed import FP8, Format, PackedWeight, Unpacked, format_of, pack
from quantern.weight_only.rounding import quantize_weight
from quantern.weight_only.words import Packing, to_words

_WORDS = (torch.int32,)


class _Tensors:
    """Those of one layer in a checkpoint."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self._tensors, self.prefix = tensors, prefix
        self._device: torch.device | None = None

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(self.prefix + name)

    def order(self, name: str, group_size: int, width: int) -> Tensor | None:
        g_idx = self.get(name)
        # Some packers store an empty tensor where there is no act-order, and some fill it with -1.
        if g_idx is None or g_idx.is_meta or (g_idx == -1).all():
            return None
        return column_order(self.prefix + name, g_idx.to(self._device), group_size, width)

    def stored(
        self,
        name: str,
        dtypes: Sequence[torch.dtype],
        shape: Sequence[int] | None = None,
        reason: str = "",
    ) -> Tensor:
        tensor = self.get(name)
        if tensor is None:
            raise ValueError(f"{self.prefix}{name} is missing")
        return check_tensor(self.prefix + name, tensor, dtypes, shape, reason)

    def take(self, name: str, *expected: Any) -> Tensor:
        """As `stored`, on the device of the first one taken."""
        tensor = self.stored(name, *expected)
        self._device = self._device or tensor.device
        return tensor.to(self._device)


def _reason(channels: int, width: int, group_size: int) -> str:
    return f"for a weight [{channels}, {width}] with a group_size of {group_size}"


class Layout(abc.ABC):
    """How a checkpoint stores a layer's weight."""

    names: ClassVar[tuple[str, ...]]
    """Of all tensors that it may have. The first holds the codes."""

    def pack(self, tensors: Mapping[str, Tensor], prefix: str = "") -> PackedWeight:
        """Check and repack the tensors whose names start with `prefix`, on their device."""
        return self._pack(_Tensors(tensors, prefix))

    def export(self, weight: PackedWeight) -> dict[str, Tensor]:
        """The tensors that `pack` takes, of a weight with this layout's codes and groups."""
        expected = PackedWeight(weight.data, None, self.format(weight.shape, weight.scale_dtype))
        if (weight.code, weight.group_size) != (expected.code, expected.group_size):
            raise ValueError(
                f"weight has {weight.code} codes and group_size {weight.group_size}, expected"
                f" {expected.code} and {expected.group_size} for {self}"
            )
        return {name: tensor.contiguous() for name, tensor in self._export(weight.unpack()).items()}

    @abc.abstractmethod
    def quantize(self, weight: Tensor) -> PackedWeight:
        """Round `weight` [N, K] to the nearest values that this layout can store."""

    @abc.abstractmethod
    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        """That which is usual in a model of `dtype`."""

    @abc.abstractmethod
    def _pack(self, tensors: _Tensors) -> PackedWeight: ...

    @abc.abstractmethod
    def _export(self, weight: Unpacked) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Awq(Layout):
    """AutoAWQ's `gemm` version: 4 bits, with zero points."""

    group_size: int = 128
    names = ("qweight", "scales", "qzeros")

    def quantize(self, weight: Tensor) -> PackedWeight:
        return quantize_weight(weight, group_size=self.group_size, scale_dtype=torch.float16)

    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        if shape[0] % 8:
            raise ValueError(
                f"the weight has {shape[0]} channels, expected a multiple of 8 for AWQ"
            )
        return format_of(shape, "int4", self.group_size, torch.float16, True)

    def _pack(self, tensors: _Tensors) -> PackedWeight:
        words = tensors.take("qweight", _WORDS)
        width, channels = words.shape[0], 8 * words.shape[1]
        groups, reason = (
            group_count(self.group_size, width),
            _reason(channels, width, self.group_size),
        )
        scales = tensors.take("scales", FLOATS, (groups, channels), reason)
        zeros = tensors.take("qzeros", _WORDS, (groups, channels // 8), reason)
        return pack(
            words.T,
            scales.T,
            zeros.T,
            None,
            width=width,
            bits=4,
            group_size=self.group_size,
            packing=Packing.AWQ,
            zero_packing=Packing.AWQ,
        )

    def _export(self, weight: Unpacked) -> dict[str, Tensor]:
        if weight.g_idx is not None:
            raise ValueError("weight has act-order, which AWQ cannot store")
        return {
            "qweight": to_words(weight.codes, 4, Packing.AWQ).T,
            "scales": weight.scales.T,
            "qzeros": to_words(weight.all_zero_points(4), 4, Packing.AWQ).T,
        }


@dataclass(frozen=True)
class Gptq(Layout):
    """GPTQ, with or without act-order. `version` 2 is the `checkpoint_format` gptq_v2."""

    bits: int = 4
    group_size: int = 128
    version: int = 1
    names = ("qweight", "scales", "qzeros", "g_idx")

    def __post_init__(self) -> None:
        check_bits(self.bits)
        if self.version not in (1, 2):
            raise ValueError(f"version is {self.version!r}, expected 1 or 2")

    def quantize(self, weight: Tensor) -> PackedWeight:
        """Symmetric, since not all readers of version 1 take a zero point of 0."""
        return quantize_weight(
            weight,
            bits=self.bits,
            group_size=self.group_size,
            symmetric=True,
            scale_dtype=torch.float16,
        )

    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        return format_of(shape, f"int{self.bits}", self.group_size, torch.float16, False)

    def _pack(self, tensors: _Tensors) -> PackedWeight:
        words, per_word = tensors.take("qweight", _WORDS), 32 // self.bits
        width, channels = per_word * words.shape[0], words.shape[1]
        g_idx = tensors.get("g_idx")
        if g_idx is not None and ceil_div(g_idx.numel(), per_word) == words.shape[0]:
            width = g_idx.numel()
        groups, reason = (
            group_count(self.group_size, width),
            _reason(channels, width, self.group_size),
        )
        scales = tensors.take("scales", FLOATS, (groups, channels), reason)
        zeros = tensors.take("qzeros", _WORDS, (groups, ceil_div(channels, per_word)), reason).T
        order = tensors.order("g_idx", self.group_size, width)
        # Symmetric channels take fewer bytes and instructions.
        middle = torch.full_like(scales.T, 2 ** (self.bits - 1), dtype=torch.uint8)
        symmetric = zeros.is_meta or torch.equal(zeros, self._zero_words(middle))
        return pack(
            words.T,
            scales.T,
            None if symmetric else zeros,
            order,
            width=width,
            bits=self.bits,
            group_size=self.group_size,
            packing=Packing.ALONG_COLUMNS,
            zero_packing=Packing.ALONG_CHANNELS,
            zero_offset=2 - self.version,
        )

    def _zero_words(self, zero_points: Tensor) -> Tensor:
        stored = (zero_points - (2 - self.version)) & (2**self.bits - 1)
        return to_words(stored, self.bits, Packing.ALONG_CHANNELS)

    def _export(self, weight: Unpacked) -> dict[str, Tensor]:
        width = weight.codes.shape[1]
        columns = torch.arange(width, dtype=torch.int32, device=weight.codes.device)
        in_order = columns // (width if self.group_size == WHOLE else self.group_size)
        return {
            "qweight": to_words(weight.codes, self.bits, Packing.ALONG_COLUMNS).T,
            "scales": weight.scales.T,
            "qzeros": self._zero_words(weight.all_zero_points(self.bits)).T,
            "g_idx": in_order if weight.g_idx is None else weight.g_idx,
        }


@dataclass(frozen=True)
class CompressedTensors(Layout):
    """The `pack-quantized` format of compressed-tensors. Per channel, group_size is -1."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = True
    names = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    def __post_init__(self) -> None:
        check_bits(self.bits)

    def quantize(self, weight: Tensor) -> PackedWeight:
        return quantize_weight(
            weight, bits=self.bits, group_size=self.group_size, symmetric=self.symmetric
        )

    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        return format_of(shape, f"int{self.bits}", self.group_size, dtype, not self.symmetric)

    def _pack(self, tensors: _Tensors) -> PackedWeight:
        words, per_word = tensors.take("weight_packed", _WORDS), 32 // self.bits
        channels, width = tensors.stored("weight_shape", (torch.int64, torch.int32), [2]).tolist()
        groups, reason = (
            group_count(self.group_size, width),
            _reason(channels, width, self.group_size),
        )
        tensors.take(
            "weight_packed",
            _WORDS,
            (channels, ceil_div(width, per_word)),
            f"for a weight_shape of [{channels}, {width}] in {self.bits} bits",
        )
        scales = tensors.take("weight_scale", FLOATS, (channels, groups), reason)
        zeros, zero_packing = self._stored_zero_points(tensors, scales.shape, reason)
        order = tensors.order("weight_g_idx", self.group_size, width)
        return pack(
            words,
            scales,
            zeros,
            order,
            width=width,
            bits=self.bits,
            group_size=self.group_size,
            packing=Packing.ALONG_COLUMNS,
            zero_packing=zero_packing,
        )

    def _stored_zero_points(
        self, tensors: _Tensors, shape: Sequence[int], reason: str
    ) -> tuple[Tensor | None, Packing]:
        name = "weight_zero_point"
        stored = tensors.get(name)
        if self.symmetric and stored is None:
            return None, Packing.BYTES
        if stored is not None and stored.dtype == torch.int8:  # As early versions stored them.
            signed = tensors.take(name, [torch.int8], shape, reason)
            if not self.symmetric:
                return signed.view(torch.uint8) + 2 ** (self.bits - 1), Packing.BYTES
            if not signed.any():
                return None, Packing.BYTES
        if self.symmetric:
            raise ValueError(
                f"{tensors.prefix}{name} holds zero points, expected none where symmetric is True"
            )
        packed_shape = (ceil_div(shape[0], 32 // self.bits), shape[1])
        return tensors.take(name, _WORDS, packed_shape, reason), Packing.ALONG_CHANNELS

    def _export(self, weight: Unpacked) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": to_words(weight.codes, self.bits, Packing.ALONG_COLUMNS),
            "weight_scale": weight.scales,
            "weight_shape": torch.tensor(weight.codes.shape, device="cpu"),
        }
        if not self.symmetric:
            zero_points = weight.all_zero_points(self.bits)
            tensors["weight_zero_point"] = to_words(zero_points, self.bits, Packing.ALONG_CHANNELS)
        elif weight.zero_points is not None:
            raise ValueError("weight has zero points, expected none where symmetric is True")
        if weight.g_idx is not None:
            tensors["weight_g_idx"] = weight.g_idx
        return tensors


@dataclass(frozen=True)
class Fp8Channel(Layout):
    """FP8 codes with a scale for each channel, or one for the tensor."""

    names = ("weight", "weight_scale")

    def quantize(self, weight: Tensor) -> PackedWeight:
        return self.pack(dict(zip(self.names, quantize_channels(weight), strict=True)))

    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        return format_of(shape, "fp8", WHOLE, torch.float32, False)

    def _pack(self, tensors: _Tensors) -> PackedWeight:
        codes, stored = tensors.take("weight", [FP8]), tensors.get("weight_scale")
        single = stored is not None and stored.numel() == 1
        shape = stored.shape if single and stored is not None else (len(codes), 1)
        scales = (
            tensors.take("weight_scale", FLOATS, shape, "or a single scale")
            .view(-1, 1)
            .expand(len(codes), 1)
        )
        return pack(codes, scales, None, None, width=codes.shape[1], bits=8, group_size=WHOLE)

    def _export(self, weight: Unpacked) -> dict[str, Tensor]:
        return {"weight": weight.codes, "weight_scale": weight.scales}


@dataclass(frozen=True)
class Fp8Block(Layout):
    """FP8 codes with a scale for each 128x128 block, as Qwen3 and DeepSeek-V3 store them."""

    names = ("weight", "weight_scale_inv")

    def quantize(self, weight: Tensor) -> PackedWeight:
        return self.pack(dict(zip(self.names, quantize_block_fp8(weight), strict=True)))

    def format(self, shape: tuple[int, int], dtype: torch.dtype) -> Format:
        return format_of(shape, "fp8", BLOCK, torch.float32, False)

    def _pack(self, tensors: _Tensors) -> PackedWeight:
        codes = tensors.take("weight", [FP8])
        blocks = [ceil_div(extent, BLOCK) for extent in codes.shape]
        scales = tensors.take(
            "weight_scale_inv", FLOATS, blocks, f"for a weight {list(codes.shape)}"
        )
        scales = scales.repeat_interleave(BLOCK, 0)[: len(codes)]
        return pack(codes, scales, None, None, width=codes.shape[1], bits=8, group_size=BLOCK)

    def _export(self, weight: Unpacked) -> dict[str, Tensor]:
        scales = weight.scales[::BLOCK]
        spread = scales.repeat_interleave(BLOCK, 0)[: len(weight.scales)]
        if not scales.is_meta and not torch.equal(spread.nan_to_num(), weight.scales.nan_to_num()):
            raise ValueError(
                "weight has scales that differ within a block of 128 channels, expected one"
                " for each"
            )
        return {"weight": weight.codes, "weight_scale_inv": scales}

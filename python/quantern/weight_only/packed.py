"""A weight in the layout that the kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantern._library import ops
from quantern.weight_only.checks import (
    FLOATS,
    check_bits,
    check_tensor,
    checked_group_size,
    column_order,
    group_count,
)
from quantern.weight_only.words import Packing

FP8 = torch.float8_e4m3fn
# In the order of their numbers in a kind; see bindings/torch/weight_format.h.
_CODES = ("int4", "int8", "fp8")
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ZERO_POINTS = 16

# Channels, width, group size and kind, as the ops take them.
Format = tuple[int, int, int, int]


class Unpacked(NamedTuple):
    """A weight's values are `(codes - zero_points) * scales`, by the group of each column."""

    codes: Tensor  # [N, K]: unsigned in uint8, or float8_e4m3fn.
    scales: Tensor  # [N, groups]
    zero_points: Tensor | None  # uint8 [N, groups]; without them, half an integer's range.
    g_idx: Tensor | None  # int32 [K], the group of each column; only for act-order.

    def all_zero_points(self, bits: int) -> Tensor:
        if self.zero_points is not None:
            return self.zero_points
        return torch.full_like(self.scales, 2 ** (bits - 1), dtype=torch.uint8)


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """The layout is private and may change with any release. To store one, see `Layout.export`."""

    data: Tensor
    order: Tensor | None
    format: Format

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int = 128,
    ) -> PackedWeight:
        """Pack the tensors of an `Unpacked`, with any strides. FP8 codes ignore `bits`."""
        codes = check_tensor("codes", codes, (torch.uint8, FP8))
        channels, width = codes.shape
        shape = (channels, group_count(group_size, width))
        reason = f"for {width} columns and a group_size of {group_size}"
        scales = check_tensor("scales", scales, FLOATS, shape, reason)
        if zero_points is not None:
            check_tensor("zero_points", zero_points, [torch.uint8], shape, reason)
        for name, tensor in (("codes", codes), ("zero_points", zero_points)):
            if bits == 4 and codes.dtype != FP8 and tensor is not None and _largest(tensor) > 15:
                raise ValueError(f"{name} holds {_largest(tensor)}, expected 0 to 15 for 4 bits")
        order = column_order("g_idx", g_idx, group_size, width)
        return pack(
            codes, scales, zero_points, order, width=width, bits=bits, group_size=group_size
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.format[0], self.format[1]

    @property
    def group_size(self) -> int:
        return self.format[2]

    @property
    def code(self) -> str:
        """`"int4"`, `"int8"` or `"fp8"`."""
        return _CODES[self.format[3] % 4]

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES[self.format[3] // 4 % 4]

    @property
    def _code_dtype(self) -> torch.dtype:
        return FP8 if self.code == "fp8" else torch.uint8

    def unpack(self) -> Unpacked:
        """Every bit that was packed."""
        return self._unpack_into(self.data.new_empty(self.shape, dtype=self._code_dtype))

    def _unpack_into(self, codes: Tensor) -> Unpacked:
        channels, width = self.shape
        groups = (channels, group_count(self.group_size, width))
        scales = self.data.new_empty(groups, dtype=self.scale_dtype)
        zero_points = self.data.new_empty(groups) if self.format[3] & _ZERO_POINTS else None
        ops.unpack_weight(codes, scales, zero_points, self.data, self.order, *self.format)
        g_idx = None if self.order is None else (self.order.argsort() // self.group_size).int()
        return Unpacked(codes, scales, zero_points, g_idx)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values [N, K] in bfloat16, float16 or float32; by default that of the scales."""
        out = self.data.new_empty(self.shape, dtype=dtype or self.scale_dtype)
        ops.dequantize_weight(out, self.data, self.order, *self.format)
        return out

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles and copies hold plain codes."""
        return _from_unpacked, (*self.unpack(), self.bits, self.group_size)


def _from_unpacked(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    bits: int,
    group_size: int,
) -> PackedWeight:
    return PackedWeight.from_codes(
        codes, scales, zero_points, g_idx, bits=bits, group_size=group_size
    )


def joined(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Along their channels. They have the same codes, width, groups and order."""
    first, channels = weights[0], [weight.shape[0] for weight in weights]
    codes = first.data.new_empty((sum(channels), first.shape[1]), dtype=first._code_dtype)
    parts = [w._unpack_into(rows) for w, rows in zip(weights, codes.split(channels), strict=True)]
    zero_points = None
    if any(part.zero_points is not None for part in parts):
        zero_points = torch.cat([part.all_zero_points(first.bits) for part in parts])
    scales = torch.cat([part.scales for part in parts])
    return _from_unpacked(codes, scales, zero_points, parts[0].g_idx, first.bits, first.group_size)


def parted(weight: PackedWeight, spans: Sequence[slice]) -> list[PackedWeight]:
    """Copies of runs of its channels."""
    codes, scales, zero_points, g_idx = weight.unpack()
    return [
        _from_unpacked(
            codes[rows],
            scales[rows],
            None if zero_points is None else zero_points[rows],
            g_idx,
            weight.bits,
            weight.group_size,
        )
        for rows in spans
    ]


def _largest(tensor: Tensor) -> int:
    return 0 if tensor.is_meta or not tensor.numel() else int(tensor.max())


def format_of(
    shape: tuple[int, int], code: str, group_size: int, scale_dtype: torch.dtype, zero_points: bool
) -> Format:
    kind = _CODES.index(code) + 4 * _SCALE_DTYPES.index(scale_dtype) + _ZERO_POINTS * zero_points
    return *shape, checked_group_size(group_size, shape[1]), kind


def unloaded(format_: Format, device: torch.device | str | None) -> PackedWeight:
    """All its scales are NaN, so that it cannot give plausible numbers."""
    data = torch.full((ops.packed_rows(*format_), 16), 0xFF, dtype=torch.uint8, device=device)
    return PackedWeight(data, None, format_)


def pack(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    order: Tensor | None,
    *,
    width: int,
    bits: int,
    group_size: int,
    packing: Packing = Packing.BYTES,
    zero_packing: Packing = Packing.BYTES,
    zero_offset: int = 0,
) -> PackedWeight:
    """All tensors have their channels first."""
    check_bits(bits)
    code = "fp8" if codes.dtype == FP8 else f"int{bits}"
    format_ = format_of(
        (len(scales), width), code, group_size, scales.dtype, zero_points is not None
    )
    data = codes.new_empty((ops.packed_rows(*format_), 16), dtype=torch.uint8)
    stored = (codes, packing, scales, zero_points, zero_packing, zero_offset)
    ops.pack_weight(data, order, *stored, *format_)
    return PackedWeight(data, order, format_)

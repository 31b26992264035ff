"""How a checkpoint stores a layer, described once for linears and for experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantern._outputs import BLOCK, WHOLE, ceil_div
from quantern.nn._stored import K_STEP
from quantern.weight_only.packed import FP8, PackedWeight, pack
from quantern.weight_only.words import Packing


class Unsupported(Exception):
    """The layer stays on vLLM's kernels. The message completes "layers with"."""


@dataclass(frozen=True)
class Stored:
    """A tensor with one entry for each `rows` channels and `columns` columns of a weight."""

    name: str
    dtype: torch.dtype | None  # Or the model's.
    rows: int = 1
    columns: int = 1
    transposed: bool = False
    packing: Packing = Packing.BYTES

    def shape(self, channels: int, width: int) -> list[int]:
        rows = ceil_div(channels, self.rows)
        columns = 1 if self.columns == WHOLE else ceil_div(width, self.columns)
        return [columns, rows] if self.transposed else [rows, columns]

    def empty(self, shape: list[int], model_dtype: torch.dtype, fill: float | None) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype or model_dtype)
        return tensor if fill is None else tensor.fill_(fill)

    def read(self, layer: torch.nn.Module, prefix: str = "") -> Tensor:
        """The layer's parameter, with its channels before its columns."""
        tensor: Tensor = getattr(layer, prefix + self.name).data
        return tensor.mT if self.transposed else tensor


@dataclass(frozen=True)
class Scheme:
    codes: Stored
    scales: Stored
    zero_points: Stored | None = None
    weight_only: bool = False
    unread: tuple[str, ...] = ()  # Further tensors of the checkpoint, which say nothing new.
    static_input: bool = False
    input_zero_points: bool = False
    power_of_two_scales: bool = False

    @property
    def bits(self) -> int:
        packed = self.codes.dtype == torch.int32
        return 32 // (self.codes.rows * self.codes.columns) if packed else 8

    @property
    def per_tensor(self) -> bool:
        return self.scales.rows == WHOLE

    @property
    def has_blocks(self) -> bool:
        return self.codes.dtype == FP8 and self.scales.columns != WHOLE

    @property
    def matrices(self) -> list[Stored]:
        return [self.codes, self.scales, *filter(None, [self.zero_points])]

    def refined(self, rows: int, columns: int) -> Scheme:
        """With a scale for smaller blocks, so that vLLM's loaders can shard them like weights."""
        scales = replace(self.scales, rows=rows, columns=columns)
        zero_points = self.zero_points and replace(self.zero_points, columns=columns)
        return replace(self, scales=scales, zero_points=zero_points)

    def check_shape(self, parts: list[int], width: int) -> None:
        """Raises Unsupported unless our ops take the channels of `parts` side by side."""
        if width % (8 if self.weight_only else K_STEP):
            raise Unsupported(f"an input width of {width}")
        word = max(
            (stored.rows for stored in self.matrices if stored.dtype == torch.int32), default=1
        )
        if any(part % word for part in parts):
            raise Unsupported("shards that cut a packed word")
        group = self.scales.columns
        if self.weight_only and group not in (WHOLE, 32, 64) and group % BLOCK:
            raise Unsupported(f"groups, or shards of groups, of {group}")

    def pack(
        self, width: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> PackedWeight:
        """The tensors have their channels first, and `scales` has a row for each."""
        return pack(
            codes,
            scales,
            zeros,
            None,
            width=width,
            bits=self.bits,
            group_size=self.scales.columns,
            packing=self.codes.packing,
            zero_packing=self.zero_points.packing if self.zero_points else Packing.BYTES,
        )


def eight_bit(
    dtype: torch.dtype, scale_name: str, block: tuple[int, int], **options: Any
) -> Scheme:
    return Scheme(
        Stored("weight", dtype), Stored(scale_name, torch.float32, *block), None, **options
    )


def awq(group_size: int) -> Scheme:
    return Scheme(
        Stored("qweight", torch.int32, 8, 1, True, Packing.AWQ),
        Stored("scales", None, 1, group_size, True),
        Stored("qzeros", torch.int32, 8, group_size, True, Packing.AWQ),
        weight_only=True,
    )


def gptq(bits: int, group_size: int, loads_g_idx: bool) -> Scheme:
    """vLLM takes only symmetric weights, and does not read their zero points either."""
    return Scheme(
        Stored("qweight", torch.int32, 1, 32 // bits, True, Packing.ALONG_COLUMNS),
        Stored("scales", None, 1, group_size, True),
        weight_only=True,
        unread=("qzeros", "g_idx") if loads_g_idx else ("qzeros",),
    )


def pack_quantized(bits: int, group_size: int, symmetric: bool) -> Scheme:
    zero_points = Stored(
        "weight_zero_point", torch.int32, 32 // bits, group_size, False, Packing.ALONG_CHANNELS
    )
    return Scheme(
        Stored("weight_packed", torch.int32, 1, 32 // bits, False, Packing.ALONG_COLUMNS),
        Stored("weight_scale", None, 1, group_size),
        None if symmetric else zero_points,
        weight_only=True,
        unread=("weight_shape",),
    )

"""How a row op turns its values into codes. docs/row-ops.md has the rules."""

from typing import Literal

import torch
from torch import Tensor

from quantern import _flags
from quantern._outputs import WHOLE

ScaleLayout = Literal["row", "column", "column_padded", "packed"]

_FP8 = torch.float8_e4m3fn
_PADDED = _flags.COLUMN_MAJOR_SCALES | _flags.PADDED_SCALES
_LAYOUTS = {
    "row": 0,
    "column": _flags.COLUMN_MAJOR_SCALES,
    "column_padded": _PADDED,
    "packed": _PADDED | _flags.PACKED_SCALES,
}


def _check_tensor(name: str, value: object) -> None:
    if value is not None and not isinstance(value, Tensor):
        raise ValueError(f"{name} is {value!r}, expected a tensor on the device of x")


def group_extents(group_shape: tuple[int, int] | None) -> tuple[int, int]:
    """The ops take zeros for scales that broadcast."""
    if group_shape is None:
        return 0, 0
    if len(group_shape) != 2 or 0 in group_shape:
        raise ValueError(f"group_shape is {group_shape}, expected rows and columns, or -1 for all")
    return group_shape[0], group_shape[1]


class Quantizer:
    """The base of PerToken, PerGroup, PerTensor and Static, in the terms of the ops' arguments."""

    def __init__(
        self,
        group: tuple[int, int],
        dtype: torch.dtype,
        *,
        zero_points: bool = False,
        power_of_two_scales: bool = False,
        scale_ub: Tensor | None = None,
        offset: int = 0,
    ) -> None:
        if dtype not in (_FP8, torch.int8):
            raise ValueError(f"dtype is {dtype}, expected torch.float8_e4m3fn or torch.int8")
        if zero_points and dtype == _FP8:
            raise ValueError(f"dtype is {dtype}, expected torch.int8 with zero_points")
        _check_tensor("scale_ub", scale_ub)
        self.given = scale_ub
        self.given_zero_points: Tensor | None = None
        self.grid = (*group, offset)
        self.flags = (
            (_flags.FP8_CODES if dtype == _FP8 else _flags.INT8_CODES)
            + (_flags.ZERO_POINTS if zero_points else 0)
            + (_flags.POWER_OF_TWO_SCALES if power_of_two_scales else 0)
        )


class PerToken(Quantizer):
    """A scale for each row, [..., 1]. `scale_ub`, one FP32 value, caps a row's peak."""

    def __init__(
        self,
        dtype: torch.dtype = _FP8,
        *,
        zero_points: bool = False,
        power_of_two_scales: bool = False,
        scale_ub: Tensor | None = None,
    ) -> None:
        super().__init__(
            (1, WHOLE),
            dtype,
            zero_points=zero_points,
            power_of_two_scales=power_of_two_scales,
            scale_ub=scale_ub,
        )


class PerGroup(Quantizer):
    """A scale for each 64 or 128 columns of a row.

    `offset` is where column 0 lies within its group, for a shard of wider rows.
    """

    def __init__(
        self,
        group_size: int = 128,
        dtype: torch.dtype = _FP8,
        *,
        scale_layout: ScaleLayout = "column",
        zero_points: bool = False,
        power_of_two_scales: bool = False,
        scale_ub: Tensor | None = None,
        offset: int = 0,
    ) -> None:
        if group_size not in (64, 128):
            raise ValueError(f"group_size is {group_size}, expected 64 or 128")
        if scale_layout not in _LAYOUTS:
            expected = ", ".join(_LAYOUTS)
            raise ValueError(f"scale_layout is {scale_layout!r}, expected one of {expected}")
        super().__init__(
            (1, group_size),
            dtype,
            zero_points=zero_points,
            power_of_two_scales=power_of_two_scales,
            scale_ub=scale_ub,
            offset=offset,
        )
        self.flags += _LAYOUTS[scale_layout]


class PerTensor(Quantizer):
    """One scale, [1], from the finite values of the whole tensor. It cannot follow a prologue."""

    def __init__(self, dtype: torch.dtype = _FP8, *, power_of_two_scales: bool = False) -> None:
        super().__init__((WHOLE, WHOLE), dtype, power_of_two_scales=power_of_two_scales)


class Static(Quantizer):
    """Given FP32 scales, and INT32 zero points of the same shape.

    They broadcast over the tensor, its rows or its columns, unless `group_shape` gives the rows and
    columns that share one.
    """

    def __init__(
        self,
        scales: Tensor,
        dtype: torch.dtype = _FP8,
        *,
        zero_points: Tensor | None = None,
        group_shape: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(scales, Tensor):
            raise ValueError(f"scales is {scales!r}, expected a tensor on the device of x")
        _check_tensor("zero_points", zero_points)
        super().__init__(group_extents(group_shape), dtype, zero_points=zero_points is not None)
        self.given = scales
        self.given_zero_points = zero_points
        self.flags += _flags.STATIC_SCALES

"""Empty tensors like those that the binding allocates, with the same strides."""

import math
from typing import cast

import torch
from torch import Tensor

from quantern import _flags

BLOCK = 128
LATENT_WIDTH, ROPE_WIDTH = 512, 64
# As an extent of a group.
WHOLE = -1
ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)


def check_activation_dtype(subject: str, dtype: torch.dtype) -> None:
    if dtype not in ACTIVATION_DTYPES:
        raise ValueError(f"{subject} {dtype}, expected torch.bfloat16 or torch.float16")


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def rows_like(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def _column_major(
    codes: Tensor, width: int, dtype: torch.dtype, per_expert: bool, padded: bool
) -> Tensor:
    extents = [cast(int, torch.sym_max(extent, 1)) for extent in codes.shape[:-1]]
    rows = math.prod(extents[1:] if per_expert else extents)
    pitch = 4 * ceil_div(rows, 4) if padded else rows
    strides = [math.prod(extents[dim + 1 :]) for dim in range(len(extents))]
    if per_expert:
        strides[0] = pitch * cast(int, torch.sym_max(width, 1))
    return codes.new_empty_strided((*codes.shape[:-1], width), (*strides, pitch), dtype=dtype)


def block_quantizer(k_offset: int, power_of_two_scales: bool) -> tuple[int, int, int, int]:
    """The last arguments of the row op inside a block-FP8 linear: its grid, and its flags."""
    flags = _flags.FP8_CODES + _flags.COLUMN_MAJOR_SCALES
    return 1, BLOCK, k_offset, flags + (_flags.POWER_OF_TWO_SCALES if power_of_two_scales else 0)


def token_quantizer(
    code_dtype: torch.dtype, static: bool, zero_points: bool
) -> tuple[int, int, int, int]:
    """Likewise for a scaled linear."""
    flags = _flags.INT8_CODES if code_dtype == torch.int8 else _flags.FP8_CODES
    flags += _flags.ZERO_POINTS if zero_points else 0
    return (0, 0, 0, flags + _flags.STATIC_SCALES) if static else (1, WHOLE, 0, flags)


def output_dtypes(flags: int) -> dict[str, torch.dtype]:
    """What a row op's quantizer writes, by name. It is empty without a quantizer."""
    if not flags & _flags.CODES:
        return {}
    dtypes = {"codes": torch.int8 if flags & _flags.INT8_CODES else torch.float8_e4m3fn}
    if not flags & _flags.STATIC_SCALES:
        dtypes["scales"] = torch.int32 if flags & _flags.PACKED_SCALES else torch.float32
        if flags & _flags.ZERO_POINTS:
            dtypes["zero_points"] = torch.int32
    return dtypes


def row_op_outputs(
    x: Tensor,
    second: Tensor | None,
    operand: Tensor | None,
    group_rows: int,
    group_columns: int,
    offset: int,
    flags: int,
) -> list[Tensor]:
    width = x.shape[-1] // 2 if flags & _flags.GATED and second is None else x.shape[-1]
    dtypes = output_dtypes(flags)
    codes = rows_like(x, width, dtypes.pop("codes", x.dtype))
    has_sum = bool(flags & _flags.RMS_NORM) and second is not None
    extras = [
        rows_like(x, width, x.dtype) for _ in range(bool(flags & _flags.KEEP_VALUES) + has_sum)
    ]
    if not dtypes:
        return [codes, *extras]

    def grid(columns: int, dtype: torch.dtype) -> Tensor:
        if group_rows == WHOLE:
            return x.new_empty(1, dtype=dtype)
        if group_rows > 1:
            return x.new_empty((ceil_div(x.shape[0], group_rows), columns), dtype=dtype)
        if not flags & _flags.COLUMN_MAJOR_SCALES:
            return rows_like(x, columns, dtype)
        per_expert = bool(flags & _flags.GATED) and operand is not None and x.dim() == 3
        return _column_major(codes, columns, dtype, per_expert, bool(flags & _flags.PADDED_SCALES))

    groups = 1 if group_columns == WHOLE else ceil_div(offset + width, group_columns)
    columns = ceil_div(groups, 4) if flags & _flags.PACKED_SCALES else groups
    zero_points = [grid(groups, torch.int32)] if "zero_points" in dtypes else []
    return [codes, grid(columns, dtypes["scales"]), *zero_points, *extras]

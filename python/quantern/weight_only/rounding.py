"""Round-to-nearest quantization of weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantern._outputs import WHOLE
from quantern.weight_only.checks import (
    FLOATS,
    check_bits,
    check_tensor,
    checked_group_size,
    group_count,
)
from quantern.weight_only.packed import PackedWeight, pack

# Bounds the FP32 temporaries.
_ELEMENTS_AT_ONCE = 1 << 22


def quantize_weight(
    weight: Tensor,
    *,
    bits: int = 4,
    group_size: int = 128,
    symmetric: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> PackedWeight:
    """Round `weight` [N, K] to the nearest codes, under scales in `scale_dtype` or its own."""
    weight = check_tensor("weight", weight, FLOATS)
    check_bits(bits)
    scale_dtype = scale_dtype or weight.dtype
    if scale_dtype not in FLOATS:
        raise ValueError(f"scale_dtype is {scale_dtype}, expected {' or '.join(map(str, FLOATS))}")
    channels, width = weight.shape
    if not width:
        raise ValueError(f"weight has shape {list(weight.shape)}, expected at least one column")
    size = checked_group_size(group_size, width)
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty((channels, group_count(size, width)), dtype=scale_dtype)
    zero_points = torch.empty_like(scales, dtype=torch.uint8)
    step = max(_ELEMENTS_AT_ONCE // width, 1)
    for first in range(0, channels, step):
        rows = slice(first, first + step)
        codes[rows], scales[rows], zero_points[rows] = _round(
            weight[rows], bits, width if size == WHOLE else size, symmetric, scale_dtype
        )
    if not weight.is_meta and not scales.isfinite().all():
        channel = int((~scales.isfinite()).nonzero()[0, 0])
        raise ValueError(
            f"weight has a value in row {channel} that is NaN, infinite or too large for"
            f" {scale_dtype} scales"
        )
    return pack(
        codes,
        scales,
        None if symmetric else zero_points,
        None,
        width=width,
        bits=bits,
        group_size=size,
    )


def _round(
    rows: Tensor, bits: int, group_size: int, symmetric: bool, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    top, width = 2**bits - 1, rows.shape[1]
    groups = F.pad(rows.float(), (0, -width % group_size)).unflatten(1, (-1, group_size))
    # Each range holds zero, which so has a code of its own.
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    # A scale that is rounded up still reaches both ends.
    exact = (span / top).clamp(min=1e-10)
    scales = exact.to(scale_dtype)
    scales = torch.where(
        scales < exact, scales.nextafter(torch.full_like(scales, torch.inf)), scales
    )
    zero_points = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((groups / scales).round() + zero_points).clamp(0, top)
    return codes.flatten(1)[:, :width], scales[..., 0], zero_points[..., 0]

"""Loads torch.ops.quantern, and gives its ops their fake-tensor rules.

The constants and shapes here mirror bindings/torch/ops.cpp.
"""

import math
from importlib import resources
from typing import cast

import torch
from torch import Tensor

torch.ops.load_library(str(resources.files("quantern") / "libquantern_torch.so"))
ops = torch.ops.quantern

BLOCK = 128

POWER_OF_TWO_SCALES = 1
BATCH_INVARIANT = 2
EARLY_WEIGHTS = 4
EARLY_SUCCESSOR = 8
OVERLAP = EARLY_WEIGHTS | EARLY_SUCCESSOR
FLOAT16_OUTPUT = 16

SCALE_LAYOUTS = {"row": 0, "column": 1, "column_padded": 2}


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def _rows_like(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def _check_one_device(*tensors: Tensor | None) -> None:
    """A weight left on the meta device lands here too, and must not yield uninitialized output."""
    devices = {str(tensor.device) for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, expected one device")


@torch.library.register_fake("quantern::quantize_group_fp8")
def _quantize_group(
    x: Tensor, group_size: int, scale_layout: int, offset: int, flags: int
) -> tuple[Tensor, Tensor]:
    codes = _rows_like(x, x.shape[-1], torch.float8_e4m3fn)
    groups = ceil_div(offset + x.shape[-1], group_size)
    if scale_layout == SCALE_LAYOUTS["row"]:
        return codes, _rows_like(x, groups, torch.float32)
    column = _rows_like(x, 1, torch.float32)
    rows = math.prod(cast(int, torch.sym_max(extent, 1)) for extent in column.shape)
    pitch = 4 * ceil_div(rows, 4) if scale_layout == SCALE_LAYOUTS["column_padded"] else rows
    return codes, column.new_empty_strided((*x.shape[:-1], groups), (*column.stride()[:-1], pitch))


@torch.library.register_fake("quantern::quantize_block_fp8")
def _quantize_block(weight: Tensor, flags: int) -> tuple[Tensor, Tensor]:
    blocks = [ceil_div(extent, BLOCK) for extent in weight.shape]
    codes = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    return codes, weight.new_empty(blocks, dtype=torch.float32)


@torch.library.register_fake("quantern::block_fp8_gemm")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    n_offset: int,
    k_offset: int,
    flags: int,
) -> Tensor:
    _check_one_device(a, a_scale, weight, weight_scale, bias)
    dtype = torch.float16 if flags & FLOAT16_OUTPUT else torch.bfloat16
    return _rows_like(a, weight.shape[0], dtype)


@torch.library.register_fake("quantern::block_fp8_linear")
def _linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *options: int
) -> Tensor:
    _check_one_device(x, weight, weight_scale, bias)
    return _rows_like(x, weight.shape[0], x.dtype)


@torch.library.register_fake("quantern::quantize_group_fp8_out")
@torch.library.register_fake("quantern::block_fp8_gemm_out")
@torch.library.register_fake("quantern::block_fp8_linear_out")
def _into_outputs(*arguments: object) -> None:
    _check_one_device(*(argument for argument in arguments if isinstance(argument, Tensor)))

"""The ops as they are written in plain torch: the benchmark's reference, and Inductor's source."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantern._outputs import BLOCK

STATIC_SCALE = 0.05


def compiled(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    torch.compiler.reset()  # Each shape gets a kernel of its own, however many came before.
    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)


def quantize(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """`kind` is group, token, int8, tensor or static."""
    width = x.shape[-1]
    values = x.float()
    if kind == "group":
        values = F.pad(values, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    if kind == "static":
        scales = values.new_full((1, 1), STATIC_SCALE)
        return (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales
    peaks = values.abs().amax((0, 1) if kind == "tensor" else -1, keepdim=True).clamp(min=1e-10)
    if kind == "int8":
        return (values / (peaks / 127)).round().to(torch.int8), peaks / 127
    codes = (values / (peaks / 448)).to(torch.float8_e4m3fn)
    return codes.flatten(1)[:, :width], (peaks / 448).flatten(1)


def dequantize(codes: Tensor, scales: Tensor, group_rows: int, group_columns: int) -> Tensor:
    spread = scales.repeat_interleave(group_rows, 0).repeat_interleave(group_columns, 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    values = x.float()
    return (values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


def gated(x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def hadamard_matrix(order: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < order:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / math.sqrt(order)


def rotate(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.reshape(-1, len(matrix)) @ matrix).view(x.shape)

"""Weight-only weights as plain codes, and their contract in float64."""

import importlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import quantern
from reference import FP8, assert_near_product

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


@dataclass
class Weight:
    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None
    g_idx: torch.Tensor | None
    bits: int
    group_size: int

    def groups(self):
        width = self.codes.shape[1]
        if self.g_idx is not None:
            return self.g_idx.long()
        size = width if self.group_size == -1 else self.group_size
        return torch.arange(width, device=self.codes.device) // size

    def values(self):
        middle = 0 if self.codes.dtype == FP8 else 2 ** (self.bits - 1)
        zeros = middle if self.zero_points is None else self.zero_points.double()[:, self.groups()]
        return (self.codes.double() - zeros) * self.scales.double()[:, self.groups()]

    def packed(self):
        tensors = self.codes, self.scales, self.zero_points, self.g_idx
        return quantern.PackedWeight.from_codes(
            *tensors, bits=self.bits, group_size=self.group_size
        )


def random_weight(
    channels,
    width,
    device,
    code="int4",
    group_size=128,
    zero_points=True,
    act_order=False,
    scale_dtype=torch.float16,
):
    """Codes and zero points take every value, and scales vary, so that a misplaced one shows."""
    bits = 4 if code == "int4" else 8
    shape = (channels, 1 if group_size == -1 else -(-width // group_size))
    codes = torch.randint(2**bits, (channels, width), dtype=torch.uint8, device=device)
    if code == "fp8":
        codes = torch.where(codes & 0x7F == 0x7F, 0, codes).view(FP8)
    scales = 2 ** (2 * torch.rand(shape, device=device) - 5 - bits)
    zeros = torch.randint(2**bits, shape, dtype=torch.uint8, device=device)
    weight = Weight(
        codes,
        scales.to(scale_dtype),
        zeros if zero_points and code != "fp8" else None,
        None,
        bits,
        group_size,
    )
    if act_order:
        weight.g_idx = weight.groups()[torch.randperm(width, device=device)].int()
    return weight


def assert_product(out, x, values, bias=None):
    """Returns the relative L2 error."""
    assert out.dtype == x.dtype
    relative = assert_near_product(out, x, values, bias, 2**-8)
    # Among thousands of terms that bound would hide a wrong one, so a large output meets this too.
    assert relative < 0.003 or min(out.shape[-1], x.shape[-1]) < 64 or out.numel() < 1000
    return relative


def words(codes, bits, dim, order=None):
    """`codes` in int32 words along `dim`, the first in the lowest bits."""
    per_word = 32 // bits
    rows = codes.long().movedim(dim, -1)
    rows = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % per_word))
    packed = sum(
        rows[:, index::per_word] << bits * slot
        for slot, index in enumerate(order or range(per_word))
    )
    return packed.int().movedim(-1, dim).contiguous()


def awq_tensors(weight):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(weight.codes.T, 4, 1, order),
        "scales": weight.scales.T.contiguous(),
        "qzeros": words(weight.zero_points.T, 4, 1, order),
    }


# `make test` puts AutoAWQ and AutoGPTQ here.
PACKERS = Path(__file__).parents[2] / "build" / "packers"


def packer(monkeypatch, name):
    """One module of a library whose package no longer imports under today's transformers."""
    parts = name.split(".")
    if not (PACKERS / parts[0]).is_dir():
        pytest.skip(f"{parts[0]} is not installed in {PACKERS}")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(PACKERS.joinpath(*parts[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)

"""Inputs, guarded outputs, bitwise comparison and refusals."""

import os
import re
from pathlib import Path

import pytest
import torch

from reference import FP8

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GUARD_ELEMENTS = 256


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.element_size()])


def assert_same_bits(actual, expected):
    """Also for tuples. Any NaN stands for any other in the wider types."""
    if isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    expected = expected.to(actual.device)
    same = bits(actual) == bits(expected)
    if actual.dtype != FP8 and actual.is_floating_point():
        same |= actual.isnan() & expected.isnan()
    assert same.all(), f"{(~same).sum()} elements differ, first {(~same).nonzero()[0].tolist()}"


def assert_chained_replays_equal_unchained(forward, x):
    """For `forward(x, chained)`, captured in a CUDA graph, on changing input."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(x, chained=True)
    for _ in range(200):
        x.normal_()
        graph.replay()
        assert_same_bits(out, forward(x, chained=False))
    assert out.isfinite().all()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def refuses(message):
    return pytest.raises((RuntimeError, ValueError), match=re.escape(message))


def activations(*shape, device, dtype=torch.bfloat16):
    """Normal values whose size varies along both axes, so that a misplaced scale shows."""
    sizes = 2 ** (2 * torch.rand(*shape[:-1], -(-shape[-1] // 64), device=device))
    sizes = sizes.repeat_interleave(64, -1)[..., : shape[-1]]
    return (torch.randn(shape, device=device) * sizes).to(dtype)


def weights(channels, features, device, n_offset=0, k_offset=0):
    codes = (100 * torch.randn(channels, features, device=device)).clamp(-448, 448).to(FP8)
    blocks = (-(-(n_offset + channels) // 128), -(-(k_offset + features) // 128))
    return codes, 1e-4 * 2 ** (2 * torch.rand(blocks, device=device))


class Guarded:
    """A NaN-filled `tensor`, with any strides, inside more NaN bytes."""

    def __init__(self, shape, dtype, device, strides=None, misalignment=0):
        strides = strides or torch.empty(shape, device="meta").stride()
        span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        self._layout = (shape, strides, _GUARD_ELEMENTS + misalignment)
        self._memory = torch.empty(span + 3 * _GUARD_ELEMENTS, dtype=dtype, device=device)
        self._memory.view(torch.uint8).fill_(0xFF)
        self.tensor = self._memory.as_strided(*self._layout)

    def holding(self, values):
        return self.tensor.copy_(values)

    def assert_guards_intact(self):
        memory = bits(self._memory).clone()
        memory.as_strided(*self._layout).fill_(memory[0].item())
        assert (memory.view(torch.uint8) == 0xFF).all()

    def assert_unwritten(self):
        assert (self._memory.view(torch.uint8) == 0xFF).all()


def strided_copies(x):
    """`x` [2, 6, K] in layouts that people pass, with NaN in every gap."""
    width = x.shape[-1]
    layouts = {
        "row-strided": ((6 * (width + 64), width + 64, 1), 0),
        "odd row stride": ((6 * (width + 3), width + 3, 1), 0),
        "offset": (None, 1),
        "uneven rows": ((7 * width, width, 1), 0),
        "swapped leading": ((width, 2 * width, 1), 0),
        "padded heads": ((6 * (width + 8) + 16, width + 8, 1), 0),
        "transposed": ((6, 1, 12), 0),
    }
    return {
        name: Guarded(x.shape, x.dtype, x.device, *layout).holding(x)
        for name, layout in layouts.items()
    }

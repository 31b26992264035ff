"""Every prologue and every quantizer, by name."""

import functools

import torch

import quantern
import reference
from cards import LARGEST_HADAMARD
from reference import FP8
from tensors import activations

INT8 = torch.int8

# The options of PerToken, or with a group of PerGroup.
DYNAMIC = {
    "token": {},
    "token ue8m0": {"power_of_two_scales": True},
    "token capped": {"scale_ub": 2.5},
    "token int8": {"dtype": INT8},
    "token int8 zero points": {"dtype": INT8, "zero_points": True},
    "group": {"group": 128},
    "group row ue8m0": {"group": 128, "scale_layout": "row", "power_of_two_scales": True},
    "group padded": {"group": 128, "scale_layout": "column_padded"},
    "group packed": {"group": 128, "scale_layout": "packed"},
    "group capped": {"group": 128, "scale_ub": 2.5},
    "group 64": {"group": 64},
    "group 64 packed": {"group": 64, "scale_layout": "packed"},
    "group int8": {"group": 128, "dtype": INT8},
    "group 64 int8 zero points": {"group": 64, "dtype": INT8, "zero_points": True},
}
# The dtype, whether there are zero points, and the group.
STATIC = {
    "static": (FP8, False, (-1, -1)),
    "static int8": (INT8, False, (-1, -1)),
    "static int8 zero point": (INT8, True, (-1, -1)),
    "static rows": (FP8, False, (1, -1)),
    "static columns": (FP8, False, (-1, 1)),
    "static 2x24": (FP8, False, (2, 24)),
    "static 3x5 int8 zero points": (INT8, True, (3, 5)),
}
QUANTIZERS = [*DYNAMIC, *STATIC]


def _dynamic(options, device):
    options = dict(options)
    if "scale_ub" in options:
        options["scale_ub"] = torch.tensor(options["scale_ub"], device=device)
    group = options.pop("group", None)
    quantizer = quantern.PerGroup(group, **options) if group else quantern.PerToken(**options)
    packed = options.pop("scale_layout", None) == "packed"

    def expected(values):
        codes, scales, *rest = reference.quantize_rows(
            values, group, **options | ({"power_of_two_scales": True} if packed else {})
        )
        return codes, reference.pack_scales(scales) if packed else scales, *rest

    return quantizer, expected


def _static(dtype, has_zero_points, group, shape, device):
    flat = (shape[:-1].numel(), shape[-1])
    block = [max(extent, 1) if size < 0 else size for extent, size in zip(flat, group, strict=True)]
    grid = [1 if size < 0 else -(-extent // size) for extent, size in zip(flat, group, strict=True)]
    scales = 0.01 * 4 ** torch.rand(grid, device=device)
    points = torch.randint(-60, 60, grid, dtype=torch.int32, device=device)
    given = (scales, points) if has_zero_points else (scales,)

    def expected(values):
        spread = [reference.spread(part, flat, block) for part in given]
        codes = reference.encode(values.reshape(flat), spread[0], dtype, *spread[1:])
        return codes.view(shape), *given

    options = {"zero_points": points if has_zero_points else None, "group_shape": group}
    return quantern.Static(scales, dtype, **options), expected


def quantizer_case(name, shape, device):
    """A quantizer for values of `shape`, and the function that gives what it must return."""
    if name in DYNAMIC:
        return _dynamic(DYNAMIC[name], device)
    return _static(*STATIC[name], torch.Size(shape), device)


PROLOGUES = [
    "norm",
    "norm without weight",
    "norm fp32 weight",
    "norm 1 + w",
    "add norm",
    "silu",
    "gelu",
    "gelu tanh",
    "hadamard",
]


def is_gated(name):
    return name.startswith(("silu", "gelu"))


def largest_hadamard_block(width):
    blocks = [outer << bits for outer in (1, 12, 20, 28) for bits in range(16)]
    return max((n for n in blocks if 2 <= n <= LARGEST_HADAMARD and width % n == 0), default=None)


def prologue_case(name, shape, dtype, device):
    """An input for outputs of `shape`, and the op. The residual is x reversed, so a row's own."""
    width = shape[-1]
    x = activations(*shape[:-1], width * (2 if is_gated(name) else 1), device=device, dtype=dtype)
    weight = torch.randn(width, device=device, dtype=torch.float32 if "fp32" in name else dtype)
    norm = functools.partial(quantern.rms_norm, weight=None if "without" in name else weight)
    ops = {
        "norm 1 + w": functools.partial(norm, unit_offset=True),
        "add norm": lambda x, **options: norm(x, residual=x.flip(-1), **options),
        "silu": quantern.silu_mul,
        "gelu": quantern.gelu_mul,
        "gelu tanh": functools.partial(quantern.gelu_mul, approximate="tanh"),
        "hadamard": functools.partial(quantern.hadamard, block_size=largest_hadamard_block(width)),
    }
    return x, ops.get(name, norm)

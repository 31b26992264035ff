"""The roundings of Hopper's FP8 tensor cores, in float64."""

import torch

BLOCK, STEP, KEPT_BITS = 128, 32, 13
LEAST_EXPONENT = -6  # Of FP8, which its subnormals share.


def _exponents(values):
    return values.abs().log2().floor()


def _cut(values, exponents):
    unit = 2 ** (exponents.clamp(min=-100) - KEPT_BITS)
    return (values / unit).trunc() * unit


def _add_step(sums, a, b):
    """The products and the running sum are cut below the highest of their exponents."""
    a, b = a[:, None].double(), b[None].double()
    products = a * b
    exponents = sum(_exponents(side).clamp(min=LEAST_EXPONENT) for side in (a, b))
    highest = exponents.where(products != 0, -torch.inf).amax(-1).maximum(_exponents(sums))
    sums = _cut(sums, highest) + _cut(products, highest[..., None]).sum(-1)
    return _cut(sums, _exponents(sums))


def product(a, a_scales, b, b_scales):
    """Of codes [M, K] and [N, K]. Scales broadcast over them, and are constant in each block."""
    totals = a.new_zeros(len(a), len(b), dtype=torch.float64)
    blocks = (
        tensor.split(BLOCK, 1)
        for tensor in (a, a_scales.expand(a.shape), b, b_scales.expand(b.shape))
    )
    for a_block, a_scale, b_block, b_scale in zip(*blocks, strict=True):
        sums = torch.zeros_like(totals)
        for step in zip(a_block.split(STEP, 1), b_block.split(STEP, 1), strict=True):
            sums = _add_step(sums, *step)
        totals += sums * a_scale[:, :1] * b_scale[:, 0]
    return totals

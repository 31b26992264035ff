"""The contracts in float64. Nothing here calls Quantern, or torch's rounding to FP8."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn


def _fp8_magnitudes(device):
    code = torch.arange(127, dtype=torch.float64, device=device)
    exponent, mantissa = code // 8, code % 8
    return torch.where(exponent > 0, (8 + mantissa) * 2 ** (exponent - 10), mantissa / 512).float()


def _fp8_codes(values):
    """Rounds to nearest even, saturating."""
    magnitudes = _fp8_magnitudes(values.device).double()
    ties = (magnitudes[1:] + magnitudes[:-1]) / 2
    size = values.abs().contiguous()
    down, up = torch.bucketize(size, ties), torch.bucketize(size, ties, right=True)
    codes = torch.where(down % 2 == 0, down, up) + 128 * values.signbit()
    return torch.where(values.isnan(), 0x7F, codes).to(torch.uint8).view(FP8)


def _divide(a, b):
    """FP32 division: rounding a float64 quotient again cannot change it."""
    return (a.double() / b.double()).float()


def _scales(peaks, power_of_two):
    floor = torch.tensor(1e-10, device=peaks.device)
    scales = _divide(peaks.float().maximum(floor), torch.full_like(peaks, 448))
    if power_of_two:
        floored = scales.maximum(floor)
        fraction, _ = floored.frexp()
        scales = torch.where(fraction == 0.5, floored, _divide(floored, fraction))
    return torch.where(peaks.isfinite(), scales, torch.nan)


def spread(scales, shape, block, offsets=(0, 0)):
    """Each element's scale, for blocks over the last two dimensions."""
    for dim, size, offset in zip((-2, -1), block, offsets, strict=True):
        if size > 1:
            index = (offset + torch.arange(shape[dim], device=scales.device)) // size
            scales = scales.index_select(dim, index)
    return scales


def quantize_groups(x, group=128, power_of_two=False, offset=0):
    padded = F.pad(x.double(), (offset, -(offset + x.shape[-1]) % group))
    groups = padded.unflatten(-1, (padded.shape[-1] // group, group))
    scales = _scales(groups.abs().amax(-1), power_of_two)
    return _fp8_codes(_divide(x, spread(scales, x.shape, (1, group), (0, offset))).double()), scales


def quantize_blocks(weight, power_of_two=False):
    rows, columns = weight.shape
    padded = F.pad(weight.double(), (0, -columns % 128, 0, -rows % 128))
    peaks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3))
    scales = _scales(peaks, power_of_two)
    return _fp8_codes(_divide(weight, spread(scales, weight.shape, (128, 128))).double()), scales


def assert_gemm(out, a, a_scale, weight, weight_scale, bias=None, n_offset=0, k_offset=0):
    """Each element is within a step of its dtype plus 2^-10 of the sum of its terms' magnitudes.

    Returns the relative L2 error.
    """
    a = a.double() * spread(a_scale.double(), a.shape, (1, 128), (0, k_offset))
    scales = spread(weight_scale.double(), weight.shape, (128, 128), (n_offset, k_offset))
    weight = weight.double() * scales
    expected = a @ weight.T + (0 if bias is None else bias.double())
    info = torch.finfo(out.dtype)
    step = info.eps * 2 ** expected.abs().clamp(min=info.tiny).log2().floor()
    error = out.double() - expected
    assert out.shape == expected.shape
    wrong = ~(error.abs() <= step + 2**-10 * (a.abs() @ weight.abs().T))
    assert not wrong.any(), f"{wrong.sum()} elements are off, first {wrong.nonzero()[0].tolist()}"
    return float(error.norm() / expected.norm())


def assert_linear(out, x, weight, weight_scale, bias=None, power_of_two_scales=False, **offsets):
    a, a_scale = quantize_groups(x, 128, power_of_two_scales, offsets.get("k_offset", 0))
    return assert_gemm(out, a, a_scale, weight, weight_scale, bias, **offsets)

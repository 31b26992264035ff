"""The contracts in float64. Nothing here calls Quantern, or torch's rounding to FP8."""

import functools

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


def _scales(spans, steps, power_of_two, cap=None):
    floor = torch.tensor(1e-10, device=spans.device)
    capped = spans.float() if cap is None else spans.float().minimum(cap)
    scales = _divide(capped.maximum(floor), torch.full_like(spans, steps))
    if power_of_two:
        floored = scales.maximum(floor)
        fraction, _ = floored.frexp()
        scales = torch.where(fraction == 0.5, floored, _divide(floored, fraction))
    return torch.where(spans.float().isfinite(), scales, torch.nan)


def spread(scales, shape, block, offsets=(0, 0)):
    """Each element's scale, for blocks over the last two dimensions."""
    for dim, size, offset in zip((-2, -1), block, offsets, strict=True):
        if size > 1:
            index = (offset + torch.arange(shape[dim], device=scales.device)) // size
            scales = scales.index_select(dim, index)
    return scales


def encode(x, scales, dtype=FP8, zero_points=0):
    """Codes under scales and zero points that broadcast over `x`."""
    quotients = _divide(x, scales).double()
    if dtype == FP8:
        return _fp8_codes(quotients)
    return (quotients.nan_to_num(0).round() + zero_points).clamp(-128, 127).to(torch.int8)


def quantize_rows(
    x, group=None, dtype=FP8, zero_points=False, power_of_two_scales=False, scale_ub=None, offset=0
):
    """For each group of a row, or for each row."""
    # Zeros change no extent, and give an empty row one.
    count = -(-(offset + x.shape[-1]) // group) if group else 1
    group = group or x.shape[-1] + 2
    groups = F.pad(x.double(), (offset, count * group - offset - x.shape[-1]))
    groups = groups.unflatten(-1, (count, group))
    per_value = functools.partial(spread, shape=x.shape, block=(1, group), offsets=(0, offset))
    if not zero_points:
        steps = 448 if dtype == FP8 else 127
        scales = _scales(groups.abs().amax(-1), steps, power_of_two_scales, scale_ub)
        return encode(x, per_value(scales), dtype), scales
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = _scales(high - low, 255, power_of_two_scales)
    points = (-128 - _divide(low, scales)).round().nan_to_num(0).int()
    return encode(x, per_value(scales), dtype, per_value(points)), scales, points


def quantize_groups(x, group=128, power_of_two=False, offset=0):
    return quantize_rows(x, group, power_of_two_scales=power_of_two, offset=offset)


def quantize_tensor(x, dtype=FP8, power_of_two_scales=False):
    peak = F.pad(x.double().flatten().nan_to_num(0, 0, 0), (0, 1)).abs().amax(0, keepdim=True)
    scale = _scales(peak, 448 if dtype == FP8 else 127, power_of_two_scales)
    return encode(x, scale, dtype), scale


def quantize_blocks(weight, power_of_two=False):
    rows, columns = weight.shape
    padded = F.pad(weight.double(), (0, -columns % 128, 0, -rows % 128))
    peaks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3))
    scales = _scales(peaks, 448, power_of_two)
    return encode(weight, spread(scales, weight.shape, (128, 128))), scales


def pack_scales(scales):
    exponents = torch.where(scales.isnan(), 255, scales.frexp()[1] + 126)
    padded = F.pad(exponents.long(), (0, -scales.shape[-1] % 4))
    return sum(padded[..., byte::4] << 8 * byte for byte in range(4)).int()


def assert_near(out, expected, allowance):
    """Each element is within a step of its dtype plus `allowance`. Gives the relative L2 error."""
    info = torch.finfo(out.dtype)
    step = info.eps * 2 ** expected.abs().clamp(min=info.tiny).log2().floor()
    assert out.shape == expected.shape
    error = out.double() - expected
    wrong = ~(error.abs() <= step + allowance)
    assert not wrong.any(), f"{wrong.sum()} elements are off, first {wrong.nonzero()[0].tolist()}"
    return float(error.norm() / expected.norm())


def assert_near_product(out, x, weight, bias, share):
    """The allowance is a `share` of the sum of the terms' magnitudes."""
    x, weight = x.double(), weight.double()
    expected = x @ weight.T + (0 if bias is None else bias.double())
    return assert_near(out, expected, share * (x.abs() @ weight.abs().T))


def assert_gemm(out, a, a_scale, weight, weight_scale, bias=None, n_offset=0, k_offset=0):
    a = a.double() * spread(a_scale.double(), a.shape, (1, 128), (0, k_offset))
    scales = spread(weight_scale.double(), weight.shape, (128, 128), (n_offset, k_offset))
    return assert_near_product(out, a, weight.double() * scales, bias, 2**-10)


def assert_linear(out, x, weight, weight_scale, bias=None, power_of_two_scales=False, **offsets):
    a, a_scale = quantize_groups(x, 128, power_of_two_scales, offsets.get("k_offset", 0))
    return assert_gemm(out, a, a_scale, weight, weight_scale, bias, **offsets)

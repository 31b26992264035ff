"""The quantizers alone, bit for bit against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
import reference
from quantern import PerGroup, PerTensor, PerToken, Static
from reference import FP8
from row_cases import DYNAMIC, INT8, QUANTIZERS, STATIC, quantizer_case
from tensors import Guarded, activations, assert_same_bits, bits, strided_copies

CODE_DTYPES = pytest.mark.parametrize("codes_dtype", [FP8, INT8], ids=["fp8", "int8"])


@given(
    name=st.sampled_from(QUANTIZERS),
    rows=st.integers(0, 40),
    width=st.integers(0, 700) | st.sampled_from([128, 512, 1536, 4096]),
    misalignment=st.sampled_from([0, 0, 1, 2, 3]),
)
def test_any_shape_into_guarded_outputs(device, any_dtype, name, rows, width, misalignment):
    x = activations(rows, width, device=device, dtype=any_dtype)
    quantizer, expected_of = quantizer_case(name, x.shape, device)
    expected = expected_of(x)
    written = expected[:1] if name in STATIC else expected
    guarded = [Guarded(t.shape, t.dtype, device, misalignment=misalignment) for t in written]
    out = tuple(output.tensor for output in guarded)
    assert_same_bits(quantern.quantize_rows(x, quantizer, out=out), expected)
    for output in guarded:
        output.assert_guards_intact()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_special_rows(device, any_dtype, name):
    x = activations(10, 384, device=device, dtype=any_dtype)
    info = torch.finfo(any_dtype)
    x[0], x[1], x[2], x[3] = 0, 3, x[2].abs(), -x[3].abs()
    x[4, 200], x[5, 7], x[6, 383] = torch.nan, torch.inf, -torch.inf
    x[7, :2] = torch.tensor([info.max, -0.0])
    x[8] *= info.tiny
    quantizer, expected_of = quantizer_case(name, x.shape, device)
    result = quantern.quantize_rows(x, quantizer)
    assert_same_bits(result, expected_of(x))
    if name in DYNAMIC and result[1].is_floating_point():
        assert result[1].isnan().any(-1).nonzero().flatten().tolist() == [4, 5, 6]
        assert not (result[1] <= 0).any()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_strided_input_equals_contiguous(device, name):
    x = activations(2, 6, 512, device=device)
    quantizer, expected_of = quantizer_case(name, x.shape, device)
    for view in strided_copies(x).values():
        assert_same_bits(quantern.quantize_rows(view, quantizer), expected_of(x))


def test_dimensions_in_any_order(device):
    x = activations(3, 4, 5, 2, 128, device=device).permute(2, 0, 3, 1, 4)
    assert_same_bits(quantern.quantize_rows(x, PerToken()), reference.quantize_rows(x))


@CODE_DTYPES
def test_division_is_exact_beside_every_tie(device, codes_dtype):
    """FP32 values within two steps of where a code changes, under scales of any size."""
    rows = 50_000 if device == "cuda" else 300
    steps = torch.arange(127, dtype=torch.uint8, device=device).view(codes_dtype).float()
    peaks = 2 ** (120 * torch.rand(rows, 1, device=device, dtype=torch.float64) - 30)
    scales = reference.quantize_rows(peaks.float(), dtype=codes_dtype)[1]
    ties = bits((steps[1:] + steps[:-1]) / 2 * scales)
    near = torch.cat([ties + shift for shift in range(-2, 3)], -1).view(torch.float32)
    x = torch.cat([peaks.float(), -peaks.float(), near], -1)
    expected = reference.quantize_rows(x, dtype=codes_dtype)
    assert_same_bits(quantern.quantize_rows(x, PerToken(codes_dtype)), expected)
    assert_same_bits(quantern.quantize_rows(x, Static(scales, codes_dtype)), expected)


@CODE_DTYPES
def test_static_scales_of_any_value(device, any_dtype, codes_dtype):
    sizes = [1e-44, 1e-38, 1e-20, 1e-3, 300, 1e20, 3e38, 0, -0.5, torch.inf, torch.nan]
    scales = torch.tensor(sizes, device=device)[:, None]
    x = (50 * torch.randn(len(sizes), 64, device=device) * scales.nan_to_num(1, 1)).to(any_dtype)
    x[:, :5] = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan])
    codes = quantern.quantize_rows(x, Static(scales, codes_dtype))[0]
    assert_same_bits(codes, reference.encode(x, scales, codes_dtype))


def test_static_zero_points_of_any_value(device):
    points = torch.tensor([[-(2**31)], [-3_000_000], [-200], [127], [2**31 - 1]], device=device)
    x = -points + 100 * torch.randn(5, 64, device=device)
    x[:, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    scales = torch.ones(5, 1, device=device)
    codes = quantern.quantize_rows(x, Static(scales, INT8, zero_points=points.int()))[0]
    assert_same_bits(codes, reference.encode(x, scales, INT8, points))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (2, 3, 1), (40,), (1, 40), (2, 3, 40)])
def test_static_scales_broadcast(device, shape):
    x, scales = activations(2, 3, 40, device=device), 0.01 + torch.rand(shape, device=device)
    codes, returned = quantern.quantize_rows(x, Static(scales))
    assert returned is scales
    assert_same_bits(codes, reference.encode(x, scales))


@CODE_DTYPES
@pytest.mark.parametrize(
    "shape", [(0, 128), (3, 0), (1, 1), (7, 333), (5, 1000), (16, 4096), (70, 1000), (2, 70_001)]
)
def test_tensor_scale_skips_non_finite_values(device, any_dtype, codes_dtype, shape):
    x = activations(*shape, device=device, dtype=any_dtype)
    x.view(-1)[5:6], x.view(-1)[99:100], x.view(-1)[-1:] = torch.nan, -torch.inf, 77
    for power_of_two in (False, True):
        expected = reference.quantize_tensor(x, codes_dtype, power_of_two)
        out = (Guarded(shape, codes_dtype, device), Guarded((1,), torch.float32, device))
        quantizer = PerTensor(codes_dtype, power_of_two_scales=power_of_two)
        result = quantern.quantize_rows(x, quantizer, out=tuple(part.tensor for part in out))
        assert_same_bits(result, expected)
        assert_same_bits(quantern.quantize_rows(x.T.contiguous().T, quantizer), expected)
        for part in out:
            part.assert_guards_intact()


@CODE_DTYPES
def test_tensor_scale_at_the_end_of_the_range(device, any_dtype, codes_dtype):
    x = activations(3, 512, device=device, dtype=any_dtype)
    x[1, 7], x[2, 9] = torch.finfo(any_dtype).max, torch.inf
    result = quantern.quantize_rows(x, PerTensor(codes_dtype))
    assert_same_bits(result, reference.quantize_tensor(x, codes_dtype, False))


def test_zero_tensor_gets_a_positive_scale(device):
    codes, scale = quantern.quantize_rows(torch.zeros(3, 64, device=device), PerTensor())
    assert 0 < scale < 1
    assert not bits(codes).any()


def test_packed_scales_layout(device):
    x = activations(5, 640, device=device)
    scales = quantern.quantize_rows(x, PerGroup(scale_layout="packed"))[1]
    assert (scales.shape, scales.stride(), scales.dtype) == ((5, 2), (1, 8), torch.int32)
    assert (scales[:, 1] >> 8 == 0).all()


@CODE_DTYPES
def test_channels(device, any_dtype, codes_dtype):
    weight = torch.nn.Parameter(activations(2, 33, 200, device=device, dtype=any_dtype))
    expected = reference.quantize_rows(weight.detach(), dtype=codes_dtype)
    assert_same_bits(quantern.quantize_channels(weight, codes_dtype), expected)


@given(
    name=st.sampled_from(QUANTIZERS),
    rows=st.integers(0, 9),
    width=st.integers(0, 700) | st.just(9000),
    transposed=st.booleans(),
)
def test_dequantize(device, any_dtype, name, rows, width, transposed):
    x = activations(rows, width, device=device)
    x[1:2, 3:4] = torch.nan
    codes, scales, *points = quantizer_case(name, x.shape, device)[1](x)
    group = STATIC[name][2] if name in STATIC else (1, DYNAMIC[name].get("group", -1))
    block = [
        max(extent, 1) if size < 0 else size for extent, size in zip(x.shape, group, strict=True)
    ]
    plain = scales
    if scales.dtype == torch.int32:
        plain = reference.quantize_rows(x, group[1], power_of_two_scales=True)[1]
    shifted = codes.double() - sum(reference.spread(part, x.shape, block) for part in points)
    expected = (shifted * reference.spread(plain, x.shape, block)).float().to(any_dtype)
    codes = codes.T.contiguous().T if transposed else codes
    out = quantern.dequantize(codes, scales, *points, group_shape=group, dtype=any_dtype)
    assert_same_bits(out, expected)


def test_dequantize_undoes_the_weight_quantizers(device):
    weight = activations(200, 300, device=device, dtype=torch.float32)
    blocks = quantern.dequantize(*quantern.quantize_block_fp8(weight), group_shape=(128, 128))
    assert ((blocks - weight).abs() <= weight.abs() / 15 + 1e-4).all()
    codes, scales = quantern.quantize_channels(weight, INT8)
    channels = quantern.dequantize(codes, scales, dtype=torch.float32)
    assert ((channels - weight).abs() <= 0.501 * scales).all()


def test_dequantize_a_shard(device):
    codes, scales = quantern.quantize_group_fp8(activations(3, 512, device=device))
    whole = quantern.dequantize(codes, scales, group_shape=(1, 128))
    shard = quantern.dequantize(codes[:, 176:], scales[:, 1:], group_shape=(1, 128), offset=48)
    assert_same_bits(shard, whole[:, 176:])

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
import reference
from reference import FP8
from tensors import Guarded, activations, assert_same_bits, bits, strided_copies


@given(
    rows=st.integers(0, 70),
    width=st.integers(0, 700) | st.sampled_from([128, 512, 4096]),
    group=st.sampled_from([64, 128]),
    offset=st.sampled_from([0, 0, 16, 48]),
    power_of_two=st.booleans(),
    column_major=st.booleans(),
    misalignment=st.sampled_from([0, 1]),
)
def test_groups_match_reference(
    device, dtype, rows, width, group, offset, power_of_two, column_major, misalignment
):
    x = activations(rows, width, device=device, dtype=dtype)
    expected = reference.quantize_groups(x, group, power_of_two, offset)
    codes = Guarded(x.shape, FP8, device, misalignment=misalignment)
    strides = (1, rows + 3) if column_major else None
    scales = Guarded(expected[1].shape, torch.float32, device, strides)
    out = (codes.tensor, scales.tensor)
    quantern.quantize_group_fp8(x, group, power_of_two_scales=power_of_two, offset=offset, out=out)
    assert_same_bits(out, expected)
    codes.assert_guards_intact()
    scales.assert_guards_intact()


@pytest.mark.parametrize("power_of_two", [False, True])
def test_every_value_under_every_peak_divides_exactly(device, dtype, power_of_two):
    """The GPU multiplies by a reciprocal, so it gets all peaks; the CPU gets a sample."""
    finite = int(bits(torch.tensor(torch.inf, dtype=dtype)))
    values = torch.arange(-(-finite // 63) * 63, device=device).reshape(-1, 63)
    peaks = torch.arange(0, finite, 1 if device == "cuda" else 997, device=device)
    for chunk in peaks.split(1024):
        peak = chunk[:, None, None].expand(-1, len(values), 1)
        x = torch.cat([peak, values.minimum(peak)], -1).to(torch.int16).view(dtype)
        x[1::2] *= -1
        assert_same_bits(
            quantern.quantize_group_fp8(x, 64, power_of_two_scales=power_of_two),
            reference.quantize_groups(x, 64, power_of_two),
        )


@pytest.mark.parametrize(
    ("layout", "strides"), [("row", (16, 1)), ("column", (1, 5)), ("column_padded", (1, 8))]
)
def test_scale_layouts_hold_the_same_bits(device, layout, strides):
    x = activations(5, 2048, device=device)
    codes, scales = quantern.quantize_group_fp8(x, scale_layout=layout)
    assert scales.stride() == strides
    assert_same_bits((codes, scales), reference.quantize_groups(x))


def test_column_major_scales_run_over_all_leading_dimensions(device):
    x = activations(2, 3, 256, device=device)
    assert quantern.quantize_group_fp8(x, scale_layout="column_padded")[1].stride() == (3, 1, 8)
    assert_same_bits(quantern.quantize_group_fp8(x[0, 0]), reference.quantize_groups(x[0, 0]))


def test_strided_input_equals_contiguous(device):
    x = activations(2, 6, 512, device=device)
    for view in strided_copies(x).values():
        assert_same_bits(quantern.quantize_group_fp8(view), reference.quantize_groups(x))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_zero_groups_get_a_positive_scale(device, dtype, power_of_two):
    x = torch.zeros(3, 256, dtype=dtype, device=device)
    codes, scales = quantern.quantize_group_fp8(x, power_of_two_scales=power_of_two)
    assert not bits(codes).any()
    assert ((scales > 0) & scales.isfinite()).all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_value_marks_only_its_group(device, dtype, poison):
    x = activations(3, 384, device=device, dtype=dtype)
    x[1, 200] = poison
    codes, scales = quantern.quantize_group_fp8(x)
    assert scales.isnan().nonzero().tolist() == [[1, 1]]
    assert (bits(codes)[1, 128:256] == 0x7F).all()
    assert_same_bits((codes, scales), reference.quantize_groups(x))


@given(
    rows=st.integers(1, 300),
    width=st.integers(1, 300),
    source=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    power_of_two=st.booleans(),
    transposed=st.booleans(),
)
def test_blocks_match_reference(device, rows, width, source, power_of_two, transposed):
    values = activations(rows, width, device=device, dtype=source)
    weight = Guarded(values.shape, source, device, (1, rows) if transposed else None).holding(
        values
    )
    assert_same_bits(
        quantern.quantize_block_fp8(weight, power_of_two_scales=power_of_two),
        reference.quantize_blocks(values, power_of_two),
    )


def test_zero_and_nan_blocks(device):
    weight = torch.zeros(256, 128, device=device)
    weight[200, 5] = torch.nan
    codes, scales = quantern.quantize_block_fp8(weight)
    assert scales[0] > 0
    assert scales[1].isnan()
    assert_same_bits((codes, scales), reference.quantize_blocks(weight))

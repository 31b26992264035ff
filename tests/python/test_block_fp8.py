import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
import reference
from reference import assert_gemm, assert_linear
from tensors import Guarded, activations, assert_same_bits, strided_copies, weights

TOKENS = [1, 2, 3, 5, 7, 16, 17, 32, 33, 64, 83, 129, 256, 513]
LAYERS = [(576, 7168), (2112, 7168), (3072, 1536), (4096, 4096), (5120, 2048), (24576, 4096)]
LAYERS += [(4096, 12288), (128, 18944), (151936, 1024), (7168, 256), (10944, 2048), (2048, 10944)]


def check_linear_and_gemm(x, channels, with_bias=False, power_of_two=False, pad=0, **offsets):
    """The linear matches the reference, and its two halves give the same bits."""
    tokens, features = x.shape
    weight = weights(channels, features, x.device, **offsets)
    bias = torch.randn(2 * channels, device=x.device).to(x.dtype)[::2] if with_bias else None
    outs = [Guarded((tokens, channels), x.dtype, x.device, (channels + pad, 1)) for _ in range(2)]
    linear, gemm = (out.tensor for out in outs)
    rounding = {"power_of_two_scales": power_of_two}

    quantern.block_fp8_linear(x, *weight, bias, out=linear, **rounding, **offsets)
    a = quantern.quantize_group_fp8(x, offset=offsets.get("k_offset", 0), **rounding)
    quantern.block_fp8_gemm(*a, *weight, bias, out=gemm, **offsets)
    assert_same_bits(linear, gemm)
    for out in outs:
        out.assert_guards_intact()
    return assert_linear(linear, x, *weight, bias, **rounding, **offsets)


SHAPES_AND_OPTIONS = {
    "with_bias": st.booleans(),
    "power_of_two": st.booleans(),
    "pad": st.sampled_from([0, 0, 1, 8]),
    "n_offset": st.sampled_from([0, 0, 64]) | st.integers(0, 127),
    "k_offset": st.sampled_from([0, 0, 0, 16, 64, 112]),
}


@given(
    tokens=st.integers(0, 40) | st.integers(0, 300),
    channels=st.integers(0, 400),
    chunks=st.integers(1, 80),
    **SHAPES_AND_OPTIONS,
)
def test_any_small_shape(device, dtype, tokens, channels, chunks, **options):
    x = activations(tokens, 16 * chunks, device=device, dtype=dtype)
    check_linear_and_gemm(x, channels, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("most_tokens", [4, 16, 32, 64, 600, 4500])
@given(data=st.data(), **SHAPES_AND_OPTIONS)
def test_any_large_shape(dtype, most_tokens, data, **options):
    random = data.draw(st.randoms(use_true_random=True))
    tokens = random.randint(most_tokens // 4, most_tokens)
    channels = int(2 ** random.uniform(4, 12)) * random.choice([1, 8])
    features = int(2 ** random.uniform(2, 7)) * random.choice([16, 128])
    x = activations(tokens, features, device="cuda", dtype=dtype)
    check_linear_and_gemm(x, channels, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "features"), LAYERS)
def test_model_layers(channels, features):
    for tokens in [*TOKENS, 2200]:
        error = check_linear_and_gemm(activations(tokens, features, device="cuda"), channels)
        if tokens * channels >= 2000:  # Fewer outputs are too small a sample.
            assert error < 0.0019


@pytest.mark.parametrize("tokens", [1, 16, 83])
def test_error_is_that_of_rounding_the_output(device, tokens):
    assert check_linear_and_gemm(activations(tokens, 2048, device=device), 2112) < 0.0019


def test_very_long_rows(device):
    check_linear_and_gemm(activations(3, 1 << 20, device=device), 24)


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (128,), (2, 1, 3, 1, 2, 128)])
def test_leading_dimensions(device, shape):
    x, weight = activations(*shape, device=device), weights(40, 128, device)
    out = quantern.block_fp8_linear(x, *weight)
    assert out.shape == (*shape[:-1], 40)
    assert_linear(out, x, *weight)
    assert_same_bits(quantern.block_fp8_gemm(*quantern.quantize_group_fp8(x), *weight), out)


@pytest.mark.parametrize("features", [512, 8192])
def test_strided_input_equals_contiguous(device, features):
    x, weight = activations(2, 6, features, device=device), weights(200, features, device)
    expected = quantern.block_fp8_linear(x, *weight)
    for view in strided_copies(x).values():
        assert_same_bits(quantern.block_fp8_linear(view, *weight), expected)
    a, a_scale = quantern.quantize_group_fp8(x)
    for view in strided_copies(a).values():
        assert_same_bits(quantern.block_fp8_gemm(view, a_scale, *weight), expected)


@pytest.mark.parametrize("tokens", [3, 40, 200])
def test_broadcast_rows(device, tokens):
    x, weight = activations(1, 256, device=device).expand(tokens, -1), weights(64, 256, device)
    out = quantern.block_fp8_linear(x, *weight)
    assert_linear(out, x, *weight)
    a, a_scale = (part.expand(tokens, -1) for part in quantern.quantize_group_fp8(x[:1]))
    assert_same_bits(quantern.block_fp8_gemm(a, a_scale, *weight), out)


@pytest.mark.parametrize("tokens", [1, 5, 40, 130])
def test_poisoned_padding_and_scale_layouts(device, tokens):
    """Every operand sits in a wider buffer of NaN, and both scales take every layout."""
    a, a_scale = reference.quantize_groups(activations(tokens, 2064, device=device))
    codes, scales = weights(200, 2064, device)
    expected = quantern.block_fp8_gemm(a, a_scale, codes, scales)
    assert_gemm(expected, a, a_scale, codes, scales)

    def padded(tensor, strides):
        return Guarded(tensor.shape, tensor.dtype, device, strides).holding(tensor)

    for strides in [(20, 1), (1, tokens + 2), (1, 256)]:
        operands = [padded(a, (2176, 1)), padded(a_scale, strides)]
        operands += [padded(codes, (2176, 1)), padded(scales, strides)]
        assert_same_bits(quantern.block_fp8_gemm(*operands), expected)


@pytest.mark.parametrize("tokens", [2, 16, 64, 130])
def test_nan_stays_in_its_row_and_zeros_stay_zero(device, tokens):
    x, weight = activations(tokens, 1024, device=device), weights(72, 1024, device)
    x[0] = 0
    clean = quantern.block_fp8_linear(x, *weight)
    x[1, 700] = torch.inf
    out = quantern.block_fp8_linear(x, *weight)
    assert not out[0].any()
    assert out[1].isnan().all()
    assert_same_bits(out[2:], clean[2:])


def test_output_dtype(device):
    a, weight = (
        reference.quantize_groups(activations(3, 128, device=device)),
        weights(8, 128, device),
    )
    bias = torch.ones(8, dtype=torch.float16, device=device)
    assert quantern.block_fp8_gemm(*a, *weight).dtype == torch.bfloat16
    assert quantern.block_fp8_gemm(*a, *weight, bias).dtype == torch.float16
    assert quantern.block_fp8_gemm(*a, *weight, out_dtype=torch.float16).dtype == torch.float16


def test_output_may_interleave_with_the_input(device):
    buffer, weight = activations(5, 256 + 64, device=device), weights(64, 256, device)
    x, out = buffer[:, :256], buffer[:, 256:]
    assert_linear(quantern.block_fp8_linear(x, *weight, out=out), x, *weight)


@pytest.mark.usefixtures("batch_invariant")
@pytest.mark.parametrize(("channels", "features"), [(576, 1168), (4096, 2048)])
def test_batch_invariant_bits_depend_on_the_token_alone(device, dtype, channels, features):
    most = 4200 if device == "cuda" else 70
    x = activations(most, features, device=device, dtype=dtype)
    operands = (
        *weights(channels, features, device),
        torch.randn(channels, device=device).to(dtype),
    )
    whole = quantern.block_fp8_linear(x, *operands)
    assert_linear(whole, x, *operands)
    for tokens in TOKENS:
        assert_same_bits(quantern.block_fp8_linear(x[-tokens:], *operands), whole[-tokens:])


@pytest.mark.gpu
@pytest.mark.large
def test_tokens_past_two_to_the_31_elements():
    x = torch.empty(524416, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    weight = weights(4096, 4096, "cuda")
    a = quantern.quantize_group_fp8(x)
    assert_same_bits(tuple(part[-200:] for part in a), reference.quantize_groups(x[-200:]))
    assert_linear(quantern.block_fp8_gemm(*a, *weight)[-200:], x[-200:], *weight)
    assert_linear(quantern.block_fp8_linear(x, *weight)[-200:], x[-200:], *weight)


@pytest.mark.gpu
@pytest.mark.large
def test_weights_past_two_to_the_31_elements():
    weight = torch.empty(524416, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    codes, scales = quantern.quantize_block_fp8(weight)
    assert_same_bits((codes[-256:], scales[-2:]), reference.quantize_blocks(weight[-256:]))
    for tokens in (1, 20, 130):
        x = activations(tokens, 4096, device="cuda")
        out = quantern.block_fp8_linear(x, codes, scales)
        assert_linear(out[:, -256:], x, codes[-256:], scales[-2:])

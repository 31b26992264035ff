"""The scaled FP8 and INT8 GEMMs, and the unquantized one."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
from cards import only_hopper
from quantern import Overlap
from reference import FP8
from scaled_cases import SCHEMES, as_gemm, assert_product, random_gemm, random_layer
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import (
    Guarded,
    activations,
    assert_chained_replays_equal_unchained,
    assert_same_bits,
    peak_bytes,
    refuses,
    strided_copies,
)

FLOATS = st.sampled_from([torch.bfloat16, torch.float16])
TOKENS = st.integers(0, 40) | st.integers(0, 300)
OUT_LAYOUTS = st.sampled_from([(0, 0), (8, 0), (3, 1)])  # The gap between rows, and an offset.
LAYERS = [(4096, 4096), (2112, 7168), (576, 7168), (24576, 1024), (1000, 12304), (72, 272)]


@pytest.fixture(params=[FP8, torch.int8], ids=["fp8", "int8"])
def code(request):
    return request.param


def guarded_out(tokens, channels, dtype, device, layout=(0, 0)):
    return Guarded((tokens, channels), dtype, device, (channels + layout[0], 1), layout[1])


@given(
    tokens=TOKENS,
    channels=st.integers(1, 700),
    chunks=st.integers(1, 170),
    options=st.fixed_dictionaries(
        dict.fromkeys(("per_token", "per_channel", "zero_points"), st.booleans())
    ),
    out_dtype=FLOATS,
    has_bias=st.booleans(),
    layout=OUT_LAYOUTS,
)
def test_gemm(device, code, tokens, channels, chunks, options, out_dtype, has_bias, layout):
    gemm = random_gemm(tokens, channels, 16 * chunks, device, code, **options)
    bias = torch.randn(channels, dtype=out_dtype, device=device) if has_bias else None
    out = guarded_out(tokens, channels, out_dtype, device, layout)
    gemm.check(gemm.run(bias, out=out.tensor), bias)
    out.assert_guards_intact()


@given(
    tokens=TOKENS,
    channels=st.integers(1, 700),
    chunks=st.integers(1, 170),
    wide=st.booleans(),
    has_bias=st.booleans(),
    layout=OUT_LAYOUTS,
)
def test_unquantized(device, dtype, tokens, channels, chunks, wide, has_bias, layout):
    x, weight = (activations(n, 8 * chunks, device=device, dtype=dtype) for n in (tokens, channels))
    bias = torch.randn(channels, dtype=dtype, device=device) if has_bias else None
    out = guarded_out(tokens, channels, torch.float32 if wide else dtype, device, layout)
    assert_product(quantern.linear(x, weight, bias, out=out.tensor), x, weight, bias)
    out.assert_guards_intact()


def assert_equals_quantizer_then_gemm(layer, x):
    out, gemm = layer(x), as_gemm(layer, x)
    assert_same_bits(out, gemm.run(layer.bias))
    gemm.check(out, layer.bias)


@pytest.mark.parametrize("scheme", SCHEMES)
@given(
    tokens=st.integers(0, 8) | st.integers(0, 70),
    channels=st.integers(1, 300),
    chunks=st.integers(1, 300),
    dtype=FLOATS,
)
def test_linear_equals_quantizer_then_gemm(device, scheme, tokens, channels, chunks, dtype):
    layer = random_layer(channels, 16 * chunks, device, scheme, dtype)
    x = activations(tokens, 16 * chunks, device=device, dtype=dtype) + 1
    assert_equals_quantizer_then_gemm(layer, x)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("tokens", "width"), [(3, 1008), (7, 496), (13, 112)])
def test_a_wide_layer_quantizes_several_tokens_in_its_kernel(dtype, scheme, tokens, width):
    layer = random_layer(31000, width, "cuda", scheme, dtype)
    x = activations(tokens, width, device="cuda", dtype=dtype) + 1
    assert_equals_quantizer_then_gemm(layer, x)
    x[1, 77] = torch.nan
    assert_same_bits(layer(x), as_gemm(layer, x).run(layer.bias))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 5, 16, 31, 64, 100, 256, 1000, 4100])
@pytest.mark.parametrize(("channels", "width"), LAYERS)
def test_model_sizes(tokens, channels, width):
    x = activations(tokens, width, device="cuda")
    for scheme in ("fp8", "int8", "int8 zero points"):
        layer = random_layer(channels, width, "cuda", scheme)
        out, gemm = layer(x), as_gemm(layer, x)
        gemm.check(out)
        assert_same_bits(gemm.run(), out)
    weight = activations(channels, width, device="cuda")
    for out_dtype in (None, torch.float32):
        assert_product(quantern.linear(x, weight, out_dtype=out_dtype), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "width"), [(2112, 7168), (256, 7168), (151936, 1024)])
def test_few_tokens_of_a_projection_a_router_and_a_vocabulary(dtype, channels, width):
    weight = 0.02 * activations(channels, width, device="cuda", dtype=dtype)
    for tokens in range(1, 18):
        x = activations(tokens, width, device="cuda", dtype=dtype)
        out = quantern.linear(x, weight, out_dtype=torch.float32 if channels == 256 else None)
        assert_product(out, x, weight)


@pytest.mark.parametrize("tokens", [8, 130])
@pytest.mark.parametrize("width", [2048, 2064, 16384, 131072])
def test_fp8_error_does_not_grow_with_width(device, batch_invariant, tokens, width):
    """In this mode no split of K helps."""
    gemm = random_gemm(tokens, 512 if tokens == 8 else 64, width, device)
    gemm.check(gemm.run())


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("zero_point", [None, 127, -(2**31)])
def test_int8_sums_are_exact(device, tokens, zero_point):
    """Channel 0 reaches the largest sum, and in channel 1 as large ones cancel but for one term."""
    width = 131056
    gemm = random_gemm(tokens, 2, width, device, torch.int8, per_token=False, per_channel=False)
    gemm.a.fill_(-128)[:, 0] = 1
    gemm.weight.fill_(-128)[1] = 127
    gemm.weight[1, width // 2 :] = -127
    gemm.weight[1, 0], gemm.weight[1, -1] = 3, 0
    gemm.a_scale.fill_(1)
    gemm.weight_scale.fill_(1)
    if zero_point is not None:
        gemm.a_zero_point = torch.tensor([zero_point], dtype=torch.int32, device=device)
    exact = (gemm.a.cpu().long() - (zero_point or 0)) @ gemm.weight.cpu().long().T
    assert exact[0, 1] == 3 * (1 - (zero_point or 0))
    assert_same_bits(gemm.run(), exact.float().bfloat16())


@pytest.mark.parametrize("scheme", ["fp8", "fp8 static", "int8 zero points", None])
@pytest.mark.parametrize("leading", [1, 2])
def test_strided_input_equals_contiguous(device, scheme, leading):
    """The gaps hold NaN."""
    x, weight = activations(2, 6, 400, device=device), activations(50, 400, device=device)
    run = random_layer(50, 400, device, scheme) if scheme else lambda x: quantern.linear(x, weight)
    part = (slice(None), slice(6 if leading == 2 else 1))
    for view in strided_copies(x).values():
        assert_same_bits(run(view[part]), run(x[part].contiguous()))


@pytest.mark.parametrize("tokens", [6, 150])
def test_strided_operands_equal_contiguous(device, code, tokens):
    gemm = random_gemm(tokens, 90, 272, device, code, zero_points=True)

    def spaced(tensor, gap, offset=0):
        return Guarded(
            tensor.shape, tensor.dtype, device, (tensor.shape[1] + gap, 1), offset
        ).holding(tensor)

    for gap, offset in ((16, 0), (3, 1)):
        strided = replace(
            gemm,
            a=spaced(gemm.a, gap, offset),
            a_scale=spaced(gemm.a_scale, 2),
            weight=spaced(gemm.weight, 48),
            weight_scale=spaced(gemm.weight_scale, 4)[:, 0],
            a_zero_point=None if code == FP8 else spaced(gemm.a_zero_point, 1),
        )
        assert_same_bits(strided.run(), gemm.run())
    x, weight = (activations(n, 264, device=device) for n in (tokens, 90))
    assert_same_bits(quantern.linear(spaced(x, 8), spaced(weight, 24)), quantern.linear(x, weight))


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (64,), (2, 1, 3, 64)])
def test_leading_dimensions(device, shape):
    x, layer = activations(*shape, device=device), random_layer(40, 64, device, "int8 zero points")
    as_gemm(layer, x).check(layer(x))
    assert_same_bits(as_gemm(layer, x).run(), layer(x))
    weight = activations(40, 64, device=device)
    assert_product(quantern.linear(x, weight), x, weight)


@pytest.mark.parametrize("scheme", ["fp8", "fp8 static", "int8", "int8 zero points", None])
@pytest.mark.parametrize("tokens", [2, 13, 130])
def test_nan_stays_in_its_row(device, scheme, tokens):
    x, weight = activations(tokens, 4368, device=device), activations(70, 4368, device=device)
    run = random_layer(70, 4368, device, scheme) if scheme else lambda x: quantern.linear(x, weight)
    clean = run(x)
    x[1, 77], clean[1] = torch.nan, torch.nan
    assert_same_bits(run(x), clean)


@pytest.mark.parametrize("scheme", ["fp8 static", "int8 static zero point"])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-4, 1e30])
def test_any_static_scale_equals_the_quantizer(device, scheme, scale):
    x, layer = activations(2, 272, device=device), random_layer(40, 272, device, scheme)
    layer.input_scale.fill_(scale)
    assert_same_bits(layer(x), as_gemm(layer, x).run())


@pytest.mark.parametrize("scheme", ["fp8", "int8 zero points", None])
def test_batch_invariance(device, batch_invariant, scheme):
    channels = 3000 if device == "cuda" else 20
    x, weight = activations(700, 4368, device=device), activations(channels, 4368, device=device)
    layer = scheme and random_layer(channels, 4368, device, scheme, x.dtype)
    run = layer or (lambda x: quantern.linear(x, weight, out_dtype=torch.float32))
    whole = run(x)
    for tokens in (1, 2, 7, 16, 30, 64, 129):
        assert_same_bits(run(x[-tokens:]), whole[-tokens:])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 300, 2048])
def test_chained_equals_unchained(tokens):
    """Each layer reads the last one's output, and the allocator reuses their buffers."""
    widths = [2048, 576, 7168, 1536, 4096, 4096, 2048]
    layers = [
        random_layer(n, k, "cuda", scheme)
        for (k, n), scheme in zip(pairwise(widths), SCHEMES, strict=True)
    ]
    last = 0.02 * activations(1000, widths[-1], device="cuda")

    def forward(x, chained):
        for layer in layers:
            x = quantern.scaled_linear(
                x,
                layer.weight,
                layer.weight_scale,
                input_scale=layer.input_scale,
                input_zero_point=layer.input_zero_point,
                weight_sums=layer.weight_sums,
                overlap=Overlap.CHAINED if chained else Overlap.NONE,
            )
        return quantern.linear(x, last, overlap=Overlap.EARLY_WEIGHTS if chained else Overlap.NONE)

    assert_chained_replays_equal_unchained(forward, activations(tokens, widths[0], device="cuda"))


@pytest.mark.gpu
@pytest.mark.large
def test_past_two_to_the_31_elements():
    large = torch.empty(524416, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    small, layer = large[:4096], random_layer(4096, 4096, "cuda", "int8 zero points")
    as_gemm(layer, large[-200:]).check(layer(large)[-200:])
    out = quantern.linear(large, small, out_dtype=torch.float32)[-200:]
    assert_product(out, large[-200:], small)
    for x in (small[:1], small[:130]):
        assert_product(quantern.linear(x, large)[:, -256:], x, large[-256:])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 512])
@only_hopper
def test_a_call_allocates_its_output_and_at_most_the_quantized_input(tokens):
    x, layer = activations(tokens, 4096, device="cuda"), random_layer(2048, 4096, "cuda", "fp8")
    extra = peak_bytes(lambda: layer(x)) - tokens * 2048 * 2
    assert extra <= (0 if tokens == 1 else tokens * (4096 + 4))


def test_schemas_and_fakes_tell_the_truth(device):
    x, weight = activations(2, 3, 64, device=device), activations(40, 64, device=device)
    layer = random_layer(40, 64, device, "int8 zero points", x.dtype)
    gemm = as_gemm(layer, x)
    with Recorder() as recorder:
        for out in (None, x.new_empty(2, 3, 40)):
            gemm.run(layer.bias, out=out)
            quantern.scaled_linear(x, layer.weight, layer.weight_scale, out=out)
            quantern.linear(x, weight, layer.bias, out=out)
        quantern.linear(x, weight, out_dtype=torch.float32)
    assert len(recorder.calls) == 7
    for op, arguments in recorder.calls:
        if op._opname.endswith("_out"):
            arguments[0].zero_()
        assert_schema_and_fake_hold(op, arguments)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


SUMS, ZERO = zeros(8, dtype=torch.int32), zeros(1, dtype=torch.int32)
BAD_CALLS = {
    "gemm": [
        ({"a": zeros(4, 32, dtype=FP8)}, "a has dtype float8_e4m3fn, expected int8"),
        ({"a": zeros(4, 48, dtype=torch.int8)}, "a has shape [4, 48], expected [4, 32]"),
        ({"a_scale": zeros(3, 1)}, "a_scale has shape [3, 1], expected [4, 1]"),
        ({"a_scale": zeros(4, 1).half()}, "a_scale has dtype float16, expected float32"),
        (
            {"weight": zeros(8, 24, dtype=torch.int8)},
            "24 columns, expected a positive multiple of 16",
        ),
        ({"weight": zeros(32, 8, dtype=torch.int8).T}, "rows must be dense"),
        ({"weight": zeros(8, 131072, dtype=torch.int8)}, "expected at most 131056 of int8"),
        ({"weight_scale": zeros(7)}, "weight_scale has shape [7], expected [8]"),
        ({"weight_scale": zeros(8, 2)}, "weight_scale has shape [8, 2], expected [8, 1]"),
        ({"a_zero_point": ZERO}, "a_zero_point is given, expected weight_sums too"),
        ({"weight_sums": SUMS}, "weight_sums is given, expected a_zero_point too"),
        ({"a_zero_point": ZERO, "weight_sums": ZERO}, "weight_sums has shape [1], expected [8]"),
        ({"weight": zeros(8, 32, dtype=FP8), "weight_sums": SUMS}, "expected int8 codes"),
        ({"bias": zeros(8)}, "bias has dtype float32, expected bfloat16"),
        ({"out_dtype": torch.float16}, "out has dtype torch.bfloat16, expected out_dtype"),
    ],
    "linear": [
        ({"x": zeros(4, 32)}, "x has dtype float32, expected bfloat16 or float16"),
        ({"x": zeros(4, 32).half()}, "out has dtype bfloat16, expected float16"),
        ({"input_scale": zeros(4)}, "input_scale has shape [4], expected [1]"),
        ({"input_zero_point": ZERO, "weight_sums": SUMS}, "expected input_scale too"),
        ({"input_scale": zeros(1), "weight_sums": SUMS}, "expected input_zero_point too"),
    ],
    "unquantized": [
        ({"weight": zeros(8, 32).half()}, "weight has dtype float16, expected bfloat16"),
        ({"weight": zeros(8, 12).bfloat16()}, "12 columns, expected a positive multiple of 8"),
        ({"weight": zeros(9, 32).bfloat16()}, "out has shape [4, 8], expected [4, 9]"),
        ({"bias": zeros(8)}, "bias has dtype float32, expected bfloat16"),
        ({"out_dtype": torch.float16}, "expected torch.bfloat16 or torch.float32"),
    ],
}


@pytest.mark.parametrize(
    ("op", "changes", "message"), [(op, *call) for op, calls in BAD_CALLS.items() for call in calls]
)
def test_bad_arguments_are_named_and_nothing_is_written(device, op, changes, message):
    x, weights = (
        zeros(4, 32).bfloat16(),
        {"weight": zeros(8, 32, dtype=torch.int8), "weight_scale": zeros(8)},
    )
    function, arguments = {
        "gemm": (
            quantern.scaled_gemm,
            {"a": zeros(4, 32, dtype=torch.int8), "a_scale": zeros(1), **weights},
        ),
        "linear": (quantern.scaled_linear, {"x": x, **weights}),
        "unquantized": (quantern.linear, {"x": x, "weight": zeros(8, 32).bfloat16()}),
    }[op]
    arguments = {
        name: value.to(device) if torch.is_tensor(value) else value
        for name, value in (arguments | changes).items()
    }
    out = Guarded((4, 8), torch.bfloat16, device)
    with refuses(message):
        function(**arguments, out=out.tensor)
    out.assert_unwritten()

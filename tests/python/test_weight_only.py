from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
from quantern import Overlap
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import (
    Guarded,
    activations,
    assert_chained_replays_equal_unchained,
    assert_same_bits,
    refuses,
    strided_copies,
)
from weight_cases import FLOATS, assert_product, awq_tensors, random_weight

TOKENS = [1, 2, 3, 5, 7, 16, 17, 32, 33, 64, 83, 129, 256, 513]
LAYERS = [(576, 7168), (4096, 4096), (6144, 4096), (5120, 2048), (24576, 4096), (128, 18944)]
LAYERS += [(151936, 1024), (2048, 10944), (3584, 7392)]
CODES = ["int4", "int8", "fp8"]
GROUP_SIZES = [32, 64, 128, 256, -1]
FORMATS = {
    "code": st.sampled_from(CODES),
    "group_size": st.sampled_from(GROUP_SIZES),
    "zero_points": st.booleans(),
    "act_order": st.sampled_from([False, False, True]),
    "scale_dtype": st.sampled_from(FLOATS),
}
OUTPUTS = {"with_bias": st.booleans(), "pad": st.sampled_from([0, 0, 1, 8])}


def check(x, weight, with_bias=False, pad=0, direct=False):
    channels = len(weight.codes)
    bias = torch.randn(2 * channels, device=x.device).to(x.dtype)[::2] if with_bias else None
    out = Guarded((len(x), channels), x.dtype, x.device, (channels + pad, 1))
    if direct:
        tensors = awq_tensors(weight).values()
        quantern.awq_linear(x, *tensors, bias, group_size=weight.group_size, out=out.tensor)
    else:
        quantern.weight_only_linear(x, weight.packed(), bias, out=out.tensor)
    out.assert_guards_intact()
    return assert_product(out.tensor, x, weight.values(), bias)


@given(
    tokens=st.integers(0, 40) | st.integers(0, 300),
    channels=st.integers(0, 300),
    width=st.integers(1, 1100) | st.sampled_from([128, 512, 1024]),
    **FORMATS,
    **OUTPUTS,
)
def test_any_small_shape(device, dtype, tokens, channels, width, with_bias, pad, **form):
    x = activations(tokens, width, device=device, dtype=dtype)
    check(x, random_weight(channels, width, device, **form), with_bias, pad)


@pytest.mark.gpu
@pytest.mark.parametrize("most_tokens", [4, 16, 32, 64, 130, 600, 4500])
@given(random=st.randoms(use_true_random=True), **FORMATS, **OUTPUTS)
def test_any_large_shape(dtype, most_tokens, random, with_bias, pad, **form):
    tokens = random.randint(most_tokens // 4, most_tokens)
    channels = int(2 ** random.uniform(4, 12)) * random.choice([1, 8])
    width = int(2 ** random.uniform(2, 6)) * random.choice([8, 32, 128])
    x = activations(tokens, width, device="cuda", dtype=dtype)
    check(x, random_weight(channels, width, "cuda", **form), with_bias, pad)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_every_format_in_every_kernel(device, dtype, code, group_size):
    """These sizes reach each size of wgmma, and each prefill tile."""
    sizes = [(1, 72), (37, 72)]
    if device == "cuda":
        sizes += [(16, 8192), (32, 8192), (40, 8192), (64, 8192), (48, 24576), (128, 24576)]
        sizes += [(tokens, 4096) for tokens in (256, 384, 512, 570, 700, 768, 2048)]
    shapes = [(*size, 1024) for size in sizes]
    if device == "cuda":
        # The widest wgmma is for a split K.
        shapes += [(83, 4096, 8192), (250, 2048, 8192), (150, 4096, 8192)]
    for scale_dtype in (dtype, torch.float32):
        for tokens, channels, width in shapes:
            weight = random_weight(
                channels, width, device, code, group_size, group_size != -1, scale_dtype=scale_dtype
            )
            x = activations(tokens, width, device=device, dtype=dtype)
            check(x, weight)
            if code == "int4" and group_size != -1 and scale_dtype == dtype:
                check(x, weight, with_bias=True, direct=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "width"), LAYERS)
@pytest.mark.parametrize(("code", "group_size"), [("int4", 64), ("int4", 128), ("int8", -1)])
def test_model_layers(channels, width, code, group_size):
    weight = random_weight(channels, width, "cuda", code, group_size, zero_points=code == "int4")
    packed, values = weight.packed(), weight.values()
    for tokens in [*TOKENS, 2200]:
        x = activations(tokens, width, device="cuda")
        assert_product(quantern.weight_only_linear(x, packed), x, values)


@given(
    tokens=st.integers(0, 20) | st.integers(0, 1200),
    random=st.randoms(use_true_random=True),
    group_size=st.sampled_from(GROUP_SIZES),
    scale_dtype=st.sampled_from(FLOATS[:2]),
    **OUTPUTS,
)
def test_awq_without_repacking(device, dtype, tokens, random, with_bias, pad, **form):
    most = 10 if device == "cuda" else 3
    channels = int(2 ** random.uniform(0, most)) * random.choice([8, 32, 32])
    width = random.randint(1, 3 * most) * random.choice([7, 64, 128])
    x = activations(tokens, width, device=device, dtype=dtype)
    check(x, random_weight(channels, width, device, **form), with_bias, pad, direct=True)


@pytest.mark.parametrize("tokens", [1, 16, 64, 300])
@pytest.mark.parametrize("code", CODES)
def test_outliers_and_a_nonzero_mean(device, dtype, tokens, code):
    """Summing first and correcting for zero points afterwards would cancel badly here."""
    x = activations(tokens, 2048, device=device, dtype=dtype) + 30
    x[:, 5::397] *= 200
    weight = random_weight(256, 2048, device, code, zero_points=False)
    check(x, weight)
    if code != "fp8":
        weight.codes[:, 5::397] = 2 ** (weight.bits - 1)  # The outliers now meet exact zeros.
        check(x, weight)


@pytest.mark.parametrize("tokens", [3, 64, 300])
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_the_range_of_bfloat16(device, tokens, size):
    weight = random_weight(64, 256, device, scale_dtype=torch.bfloat16)
    weight.scales *= size
    check(activations(tokens, 256, device=device) * size, weight)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_one_token_for_each_column_gives_the_weight(device, dtype, code, group_size):
    weight = random_weight(40, 300, device, code, group_size, act_order=True, scale_dtype=dtype)
    expected = weight.values().to(dtype)
    identity = torch.eye(300, dtype=dtype, device=device)
    assert torch.equal(weight.packed().dequantize(), expected)
    for tokens in (300, 10):
        out = quantern.weight_only_linear(identity[-tokens:], weight.packed())
        assert torch.equal(out.T, expected[:, -tokens:])


@given(channels=st.integers(0, 70), width=st.integers(1, 600), **FORMATS)
def test_unpacking_gives_every_bit_back(device, channels, width, **form):
    weight = random_weight(channels, width, device, **form)
    expected = weight.codes, weight.scales, weight.zero_points
    weight.codes, weight.scales = weight.codes.T.contiguous().T, weight.scales.T.contiguous().T
    packed = weight.packed()
    *tensors, g_idx = packed.unpack()
    for tensor, original in zip(tensors, expected, strict=True):
        assert (
            tensor is None if original is None else torch.equal(tensor.double(), original.double())
        )
    assert g_idx is None or torch.equal(g_idx, weight.g_idx)
    assert torch.equal(packed.dequantize(torch.float32), weight.values().float())


def test_very_long_rows(device):
    check(activations(3, 1 << 20, device=device), random_weight(24, 1 << 20, device))


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (128,), (2, 1, 3, 1, 2, 128)])
def test_leading_dimensions(device, shape):
    x, weight = activations(*shape, device=device), random_weight(40, 128, device)
    assert_product(quantern.weight_only_linear(x, weight.packed()), x, weight.values())


@pytest.mark.parametrize("width", [500, 4096])
@pytest.mark.parametrize("act_order", [False, True])
def test_strided_input_equals_contiguous(device, width, act_order):
    """The gaps hold NaN."""
    x = activations(2, 6, width, device=device)
    weight = random_weight(200, width, device, act_order=act_order).packed()
    expected = quantern.weight_only_linear(x, weight)
    for view in strided_copies(x).values():
        assert_same_bits(quantern.weight_only_linear(view, weight), expected)
    broadcast = x[:1, :1].expand(2, 6, -1)
    assert_same_bits(quantern.weight_only_linear(broadcast, weight)[0, 0], expected[0, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width"),
    [(12, 12288), (70, 1001), (200, 9000), (2201, 333), (1100, 4100), (12, 120000)],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_act_order_equals_sorting_the_columns(tokens, width, offset):
    """Sizes that gather a row by several CTAs, in several turns, with other rows, and directly."""
    x = activations(tokens, width + 8 - width % 8, device="cuda")[:, offset : offset + width]
    weight = random_weight(48, width, "cuda", act_order=True)
    out = quantern.weight_only_linear(x, weight.packed())
    order = weight.g_idx.argsort(stable=True)
    weight.codes, weight.g_idx = weight.codes[:, order], None
    assert_same_bits(out, quantern.weight_only_linear(x[:, order], weight.packed()))


@pytest.mark.parametrize("tokens", [2, 13, 64, 130])
def test_nan_stays_in_its_row_or_channel(device, tokens):
    x, weight = activations(tokens, 1000, device=device), random_weight(72, 1000, device, "fp8")
    x[0] = 0
    clean = quantern.weight_only_linear(x, weight.packed())
    x[1, 700] = torch.nan
    weight.codes.view(torch.uint8)[5, 999] = 0x7F
    clean[1] = clean[:, 5] = torch.nan
    assert_same_bits(quantern.weight_only_linear(x, weight.packed()), clean)
    assert not clean[0, 6:].any()


@pytest.mark.usefixtures("batch_invariant")
@pytest.mark.parametrize(("code", "group_size"), [("int4", 128), ("int8", -1), ("fp8", 32)])
@pytest.mark.parametrize(("channels", "width"), [(576, 1168), (4096, 2048)])
def test_batch_invariant_bits_depend_on_the_token_alone(
    device, dtype, code, group_size, channels, width
):
    most = 4200 if device == "cuda" else 40
    channels = channels if device == "cuda" else channels // 16
    x, bias = (
        activations(*shape, device=device, dtype=dtype) for shape in ((most, width), (channels,))
    )
    weight = random_weight(channels, width, device, code, group_size, zero_points=code == "int4")
    packed = weight.packed()
    whole = quantern.weight_only_linear(x, packed, bias)
    assert_product(whole, x, weight.values(), bias)
    for tokens in TOKENS:
        assert_same_bits(quantern.weight_only_linear(x[-tokens:], packed, bias), whole[-tokens:])
        if code == "int4" and channels % 8 == 0:
            direct = quantern.awq_linear(x[-tokens:], *awq_tensors(weight).values(), bias)
            assert_same_bits(direct, whole[-tokens:])


@pytest.mark.gpu
@pytest.mark.large
def test_past_two_to_the_31_elements():
    x = torch.empty(524416, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    weight = random_weight(4096, 4096, "cuda", act_order=True)
    assert_product(
        quantern.weight_only_linear(x, weight.packed())[-200:], x[-200:], weight.values()
    )
    weight = random_weight(524416, 4096, "cuda", "int8")
    packed = weight.packed()
    assert torch.equal(packed.unpack().codes[-256:], weight.codes[-256:])
    weight.codes, weight.scales, weight.zero_points = (
        t[-256:] for t in (weight.codes, weight.scales, weight.zero_points)
    )
    for tokens in (1, 130):
        assert_product(
            quantern.weight_only_linear(x[:tokens], packed)[:, -256:], x[:tokens], weight.values()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 300, 2048])
def test_chained_equals_unchained(tokens):
    """Each layer reads the last one's output, and the allocator reuses their buffers."""
    widths = [2048, 576, 7168, 1536, 4096, 4096, 4096, 2048]
    weights = [
        random_weight(n, k, "cuda", act_order=k == 1536, zero_points=k == 7168)
        for k, n in pairwise(widths)
    ]
    packed, awq = [weight.packed() for weight in weights], awq_tensors(weights[2]).values()

    def forward(x, chained):
        for index, weight in enumerate(packed):
            early = Overlap.CHAINED if index + 1 < len(packed) else Overlap.EARLY_WEIGHTS
            overlap = early if chained else Overlap.NONE
            if index == 2:
                x = quantern.awq_linear(x, *awq, overlap=overlap)
            else:
                x = quantern.weight_only_linear(x, weight, overlap=overlap)
        return x

    assert_chained_replays_equal_unchained(forward, activations(tokens, widths[0], device="cuda"))


@pytest.mark.gpu
def test_threads_on_side_streams_equal_serial():
    weight = random_weight(576, 1024, "cuda", act_order=True).packed()
    inputs = [[activations(m, 1024, device="cuda") for m in range(at, 200, 9)] for at in (1, 4)]
    expected = tuple(
        tuple(quantern.weight_only_linear(x, weight) for x in batch) for batch in inputs
    )

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            return tuple(quantern.weight_only_linear(x.clone(), weight) for x in batch)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        results = tuple(pool.map(work, inputs))
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_schemas_and_fakes(device):
    x, weight = activations(3, 256, device=device), random_weight(32, 256, device)
    packed, awq = weight.packed(), awq_tensors(weight).values()
    with Recorder() as recorder:
        for out in (None, x.new_empty(3, 32)):
            quantern.weight_only_linear(x, packed, out=out)
            quantern.awq_linear(x, *awq, out=out)
    for op, arguments in recorder.calls:
        out.zero_()
        assert_schema_and_fake_hold(
            op, tuple(a.clone() if torch.is_tensor(a) else a for a in arguments)
        )


def test_bad_arguments_write_nothing(device):
    x, weight = activations(3, 256, device=device), random_weight(32, 256, device)
    packed, (qweight, scales, qzeros) = weight.packed(), awq_tensors(weight).values()
    out = Guarded((3, 32), x.dtype, device)

    def linear(x=x, data=packed.data, order=None, form=packed.format, bias=None):
        quantern.weight_only_linear(
            x, quantern.PackedWeight(data, order, form), bias, out=out.tensor
        )

    def awq(qweight=qweight, scales=scales, qzeros=qzeros, **options):
        quantern.awq_linear(x, qweight, scales, qzeros, out=out.tensor, **options)

    calls = {
        "x has shape [3, 128], expected [3, 256]": lambda: linear(x[:, :128]),
        "x has dtype float32": lambda: linear(x.float()),
        "out has dtype bfloat16, expected float16": lambda: linear(x.half()),
        "bias has shape [256], expected [32]": lambda: linear(bias=x[0]),
        "packed has shape [267, 16], expected [268, 16]": lambda: linear(data=packed.data[1:]),
        "it must be dense": lambda: linear(data=packed.data[:1].expand(268, -1)),
        "order has shape [32], expected [256]": lambda: linear(order=qweight[:32, 0]),
        "group_size is 48": lambda: linear(form=(32, 256, 48, packed.format[3])),
        "kind is 3": lambda: linear(form=(32, 256, 128, 3)),
        "scales has shape [2, 32], expected [4, 32]": lambda: awq(group_size=64),
        "scales has dtype float32": lambda: awq(scales=scales.float()),
        "qzeros has shape [4, 2], expected [2, 4]": lambda: awq(qzeros=qzeros.T),
        "qweight has dtype uint8": lambda: awq(qweight.view(torch.uint8)),
    }
    for message, call in calls.items():
        with refuses(message):
            call()
    out.assert_unwritten()


def test_a_wrong_order_stays_inside_the_row(device):
    x = Guarded((2, 256), torch.bfloat16, device).holding(activations(2, 256, device=device))
    packed = random_weight(32, 256, device).packed()
    order = torch.tensor([-(2**31), 2**31 - 1, 256, -1] * 64, dtype=torch.int32, device=device)
    weight = quantern.PackedWeight(packed.data, order, packed.format)
    assert quantern.weight_only_linear(x, weight).isfinite().all()

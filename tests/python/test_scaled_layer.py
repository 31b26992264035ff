"""ScaledLinear: its state, and its place in the fused layers and under the pass."""

import copy

import pytest
import torch
import torch.nn.functional as F

import quantern
from pass_tools import Compiled
from quantern import _chain
from quantern.nn import FusedSequence, GatedMlp, NormLinear, ScaledLinear
from reference import FP8
from scaled_cases import SCHEMES, random_layer
from schemas import Recorder
from tensors import activations, assert_same_bits, refuses


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


def empty_like(layer, device, **options):
    scheme = {name: getattr(layer, name) for name in ("code_dtype", "static", "zero_points")}
    sizes = layer.in_features, layer.out_features, layer.bias is not None
    return ScaledLinear(*sizes, device=device, **scheme | options)


@pytest.mark.parametrize(("code", "limit"), [(FP8, 0.05), (torch.int8, 0.02)])
def test_from_linear_is_close_to_it(device, dtype, code, limit):
    plain = torch.nn.Linear(256, 100, device=device, dtype=dtype)
    x = activations(9, 256, device=device, dtype=dtype)
    expected = plain(x).float()
    assert (ScaledLinear.from_linear(plain, code)(x) - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("assign", [False, True])
def test_state_round_trips(device, scheme, assign):
    layer, x = (
        random_layer(40, 64, device, scheme, torch.bfloat16),
        activations(3, 64, device=device),
    )
    names = {"weight", "weight_scale", "bias"} | ({"input_scale"} if layer.static else set())
    assert set(layer.state_dict()) == names | (
        {"input_zero_point"} if layer.static and layer.zero_points else set()
    )
    loaded = empty_like(layer, "meta" if assign else device)
    loaded.load_state_dict(layer.state_dict(), assign=assign)
    for other in (loaded, copy.deepcopy(layer).float().bfloat16().to(device)):
        assert_same_bits(other(x), layer(x))


def test_an_unloaded_layer_gives_nan(device):
    assert ScaledLinear(64, 8, device=device)(activations(2, 64, device=device)).isnan().all()


def test_takes_tensors_as_checkpoints_store_them(device):
    """With 16-bit scales, single values of no dimension, and zero points in int8."""
    layer, x = (
        random_layer(40, 64, device, "int8 static zero point"),
        activations(3, 64, device=device),
    )
    layer.weight_scale.fill_(2**-9)
    layer.input_scale.fill_(0.0625)
    state = {
        "weight": layer.weight,
        "weight_scale": torch.tensor(2**-9).bfloat16(),
        "weight_zero_point": torch.zeros(40, 1, dtype=torch.int8),
        "input_scale": torch.tensor(0.0625).half(),
        "input_zero_point": layer.input_zero_point.to(torch.int8),
    }
    loaded = empty_like(layer, device, per_channel=False)
    address = loaded.weight_sums.data_ptr()
    loaded.load_state_dict(state)
    assert_same_bits(loaded(x), layer(x))
    assert (loaded.weight_sums.data_ptr(), len(state)) == (address, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(8, 32)}, "0.weight has dtype torch.float32, expected torch.int8"),
        ({"weight_scale": None}, "0.weight comes without its 0.weight_scale"),
        ({"weight_scale": torch.ones(8, 2)}, "size mismatch for 0.weight_scale"),
        ({"weight_scale": torch.ones(8, 1).int()}, "expected a float type"),
        ({"input_scale": torch.ones(1)}, "0.input_scale is given, expected none"),
        (
            {"input_zero_point": torch.ones(1)},
            "0.input_zero_point is given, expected none, or zeros",
        ),
        ({"weight_zero_point": torch.ones(8, 1)}, "0.weight_zero_point is given"),
    ],
)
def test_refuses_state_that_it_would_misread(changes, message):
    layer = random_layer(8, 32, "cpu", "int8")
    state = {f"0.{name}": t for name, t in (layer.state_dict() | changes).items() if t is not None}
    with refuses(message):
        torch.nn.Sequential(layer).load_state_dict(state, strict=False)


def test_refuses_bad_options():
    with refuses("code_dtype is torch.uint8, expected"):
        ScaledLinear(32, 8, code_dtype=torch.uint8)
    with refuses("expected torch.int8 with zero_points"):
        ScaledLinear(32, 8, zero_points=True)
    layers = [random_layer(8, 32, "cpu", "fp8 static") for _ in range(2)]
    layers[1].input_scale *= 2
    with refuses("layer 1 has input_scale"):
        ScaledLinear.merge(*layers)
    with refuses("layer 1 is Linear, expected ScaledLinear"):
        ScaledLinear.merge(layers[0], torch.nn.Linear(32, 8))
    with refuses("input_scale is 0.1, expected a tensor"):
        ScaledLinear.from_linear(torch.nn.Linear(32, 8), input_scale=0.1)


def test_merge_keeps_one_copy(device, batch_invariant, scheme):
    layers = [
        random_layer(n, 64, device, scheme, torch.bfloat16 if n > 9 else None) for n in (40, 9)
    ]
    layers[1].weight_scale = layers[1].weight_scale[0]
    x = activations(3, 64, device=device)
    expected = torch.cat([layer(x) for layer in layers], -1)
    merged = ScaledLinear.merge(*layers)
    assert_same_bits(merged(x), expected)
    assert layers[1].weight.data_ptr() == merged.weight[40].data_ptr()


def test_fuses_and_chains(device, scheme):
    sizes = [(128, 128), (512, 128), (128, 256), (192, 128)]
    o, gate_up, down, qkv = (random_layer(n, k, device, scheme) for n, k in sizes)
    norm = torch.rand(128, device=device).bfloat16() + 0.5
    sequence = FusedSequence(o, GatedMlp(NormLinear(norm, gate_up), down), NormLinear(norm, qkv))

    def separate(x, residual):
        residual = residual + o(x)
        residual = residual + down(quantern.silu_mul(gate_up(quantern.rms_norm(residual, norm))))
        return qkv(quantern.rms_norm(residual, norm)), residual

    compiled = Compiled(separate, dynamic=True)
    for tokens in (3, 70):
        inputs = [activations(tokens, 128, device=device) for _ in range(2)]
        with Recorder() as recorder:
            assert_same_bits(sequence(*inputs), expected := separate(*inputs))
        assert recorder.calls[0][0] is _chain.CHAIN
        assert_same_bits(compiled(*inputs), expected)
    fed = ["add+norm+quantize", "scaled_gemm"]
    assert compiled.fused == ["scaled_linear", *fed, "silu+quantize", "scaled_gemm", *fed]
    assert (compiled.chained, compiled.graphs, compiled.report.missed) == (["chain"], 1, [])


def test_linears_share_a_quantizer_only_if_it_is_the_same(device):
    layers = [
        random_layer(32, 64, device, name)
        for name in ("fp8", "fp8", "int8", "fp8 static", "fp8 static")
    ]
    layers[-1].input_scale *= 3
    compiled, x = (
        Compiled(lambda x: tuple(layer(x) for layer in layers)),
        activations(5, 64, device=device),
    )
    assert_same_bits(compiled(x), tuple(layer(x) for layer in layers))
    assert compiled.fused == ["quantize", *["scaled_gemm"] * 2, *["scaled_linear"] * 3]


def test_the_pass_keeps_the_refusal_of_several_static_scales():
    layer, x = random_layer(32, 64, "cpu", "fp8 static"), activations(64, 64, device="cpu")
    layer.input_scale = torch.ones(64)
    with refuses("input_scale has shape [64], expected [1]"):
        Compiled(lambda x: layer(quantern.rms_norm(x)))(x)


def test_the_unquantized_linear_chains_behind_a_norm(device):
    x, weight = activations(5, 64, device=device), activations(40, 64, device=device)
    compiled = Compiled(
        lambda x: quantern.linear(F.rms_norm(x, [64], eps=1e-6), weight, out_dtype=torch.float32)
    )
    expected = quantern.linear(quantern.rms_norm(x), weight, out_dtype=torch.float32)
    assert_same_bits(compiled(x), expected)
    assert (compiled.fused, compiled.chained) == (["norm", "linear"], ["chain"])

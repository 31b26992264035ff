"""Importers and exporters, against the formats' own packers and against the tests' own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
from quantern import Awq, CompressedTensors, Fp8Block, Fp8Channel, Gptq
from tensors import activations, assert_same_bits, refuses, weights
from weight_cases import assert_product, awq_tensors, packer, random_weight, words


def linear_of(weight):
    linear = torch.nn.Linear(*reversed(weight.codes.shape), bias=False)
    linear.weight.data = weight.values().float()
    return linear


def check_layout(layout, tensors, values, device):
    """The tensors give `values`, and come back as they were."""
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    packed = layout.pack({f"mlp.up.{name}": t for name, t in tensors.items()}, "mlp.up.")
    assert torch.equal(packed.dequantize(torch.float32), values.float().to(device))
    x = activations(3, values.shape[1], device=device)
    assert_product(quantern.weight_only_linear(x, packed), x, values.to(device))
    exported = layout.export(packed)
    assert exported.keys() == tensors.keys()
    for name, tensor in exported.items():
        assert tensor.is_contiguous()
        assert tensor.dtype == tensors[name].dtype
        assert torch.equal(tensor.double().cpu(), tensors[name].double().cpu())


@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_autoawq(monkeypatch, device, group_size):
    gemm = packer(monkeypatch, "awq.modules.linear.gemm")
    monkeypatch.setattr(gemm, "get_best_device", lambda: "cpu")
    weight = random_weight(96, 384, "cpu", group_size=group_size)
    scales, zeros = weight.scales.T.contiguous(), weight.zero_points.T.float()
    size = 384 if group_size == -1 else group_size
    layer = gemm.WQLinear_GEMM.from_linear(linear_of(weight), 4, size, False, scales, zeros)
    check_layout(Awq(group_size), layer.state_dict(), weight.values(), device)
    x = activations(3, 384, device=device, dtype=torch.float16)
    tensors = (tensor.to(device) for tensor in (layer.qweight, layer.scales, layer.qzeros))
    assert_product(
        quantern.awq_linear(x, *tensors, group_size=group_size), x, weight.values().to(device)
    )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("act_order", [False, True])
def test_autogptq(monkeypatch, device, bits, group_size, symmetric, act_order):
    module = packer(monkeypatch, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    weight = random_weight(96, 384, "cpu", f"int{bits}", group_size, act_order=act_order)
    # Its packer spills a zero point of 0 into the neighbouring ones.
    weight.zero_points.clamp_(*(2 ** (bits - 1),) * 2 if symmetric else (1,))
    layer = module.QuantLinear(bits, group_size, 384, 96, False)
    layer.pack(
        linear_of(weight), weight.scales.float(), weight.zero_points.float(), weight.groups().int()
    )
    check_layout(Gptq(bits, group_size), layer.state_dict(), weight.values(), device)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors(device, bits, group_size, symmetric):
    library = pytest.importorskip("compressed_tensors")
    width = 203 if group_size == -1 else 384
    weight = random_weight(
        37, width, "cpu", f"int{bits}", group_size, not symmetric, scale_dtype=torch.float32
    )
    grouping = {"strategy": "channel"} if group_size == -1 else {"group_size": group_size}
    arguments = library.quantization.QuantizationArgs(
        num_bits=bits, symmetric=symmetric, **grouping
    )
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": weight.values().float(), "weight_scale": weight.scales}
    if not symmetric:
        state["weight_zero_point"] = (weight.zero_points.int() - 2 ** (bits - 1)).to(torch.int8)
    tensors = library.compressors.PackedQuantizationCompressor.compress(state, scheme)
    check_layout(CompressedTensors(bits, group_size, symmetric), tensors, weight.values(), device)


SIZES = {
    "channels": st.integers(1, 80),
    "width": st.integers(1, 500),
    "group_size": st.sampled_from([32, 64, 128, 256, -1]),
}


@given(**SIZES)
def test_awq_of_any_size(device, channels, width, group_size):
    weight = random_weight(8 * channels, width, device, group_size=group_size)
    check_layout(Awq(group_size), awq_tensors(weight), weight.values(), device)


def gptq_tensors(weight, version=1):
    stored = (weight.zero_points.T.long() + version - 2) % 2**weight.bits
    return {
        "qweight": words(weight.codes.T, weight.bits, 0),
        "scales": weight.scales.T.contiguous(),
        "qzeros": words(stored, weight.bits, 1),
        "g_idx": weight.groups().int(),
    }


@given(
    bits=st.sampled_from([4, 8]), version=st.sampled_from([1, 2]), act_order=st.booleans(), **SIZES
)
def test_gptq_of_any_size(device, bits, version, act_order, channels, width, group_size):
    weight = random_weight(channels, width, device, f"int{bits}", group_size, act_order=act_order)
    check_layout(
        Gptq(bits, group_size, version), gptq_tensors(weight, version), weight.values(), device
    )


def compressed_tensors(weight):
    return {
        "weight_packed": words(weight.codes, weight.bits, 1),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
        "weight_zero_point": words(weight.zero_points, weight.bits, 0),
    }


def test_the_spellings_of_compressed_tensors(device):
    layout = CompressedTensors(symmetric=False)
    weight = random_weight(21, 300, device)
    tensors = compressed_tensors(weight)
    signed = (weight.zero_points.int() - 8).to(torch.int8)
    unset = torch.full((300,), -1, dtype=torch.int32)
    for extra in (
        {"weight_zero_point": signed},
        {"weight_g_idx": unset},
        {"weight_g_idx": unset[:0]},
    ):
        assert torch.equal(
            layout.pack(tensors | extra).dequantize(torch.float32), weight.values().float()
        )
    weight.g_idx = weight.groups().flip(0).int()
    check_layout(layout, tensors | {"weight_g_idx": weight.g_idx}, weight.values(), device)


def test_fp8(device):
    codes, blocks = weights(200, 400, device)
    spread = blocks.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :400]
    check_layout(
        Fp8Block(), {"weight": codes, "weight_scale_inv": blocks}, codes.double() * spread, device
    )
    channels = 1e-4 * (1 + torch.rand(200, 1, device=device))
    check_layout(
        Fp8Channel(), {"weight": codes, "weight_scale": channels}, codes.double() * channels, device
    )
    single = Fp8Channel().pack({"weight": codes, "weight_scale": channels[0, 0]})
    assert torch.equal(single.dequantize(), codes.float() * channels[0])


def test_refusals_name_the_tensor(device):
    weight = random_weight(32, 256, device)
    gptq, compressed = gptq_tensors(weight), compressed_tensors(weight)
    g_idx, asymmetric = gptq["g_idx"], CompressedTensors(symmetric=False)
    cases = [
        (Gptq(), gptq | {"scales": None}, "q.scales is missing"),
        (Gptq(8), gptq, "q.scales has shape [2, 32], expected [1, 32] for a weight [32, 128]"),
        (
            Gptq(4, 64),
            gptq,
            "q.scales has shape [2, 32], expected [4, 32] for a weight [32, 256] with a"
            " group_size of 64",
        ),
        (Gptq(4, 48), gptq, "group_size is 48, expected 32, 64, a multiple of 128, or -1"),
        (Gptq(), gptq | {"qzeros": gptq["qzeros"].T}, "q.qzeros has shape [4, 2], expected [2, 4]"),
        (Gptq(), gptq | {"qweight": gptq["qweight"].float()}, "q.qweight has dtype torch.float32"),
        (Gptq(), gptq | {"g_idx": g_idx[:100]}, "q.g_idx has shape [100], expected [256]"),
        (Gptq(), gptq | {"g_idx": 2 * g_idx}, "q.g_idx holds 2, expected groups 0 to 1"),
        (Gptq(), gptq | {"g_idx": g_idx - 1}, "q.g_idx holds -1"),
        (Gptq(), gptq | {"g_idx": 0 * g_idx}, "q.g_idx gives group 0 256 columns, expected 128"),
        (Awq(), gptq, "q.scales has shape [2, 32], expected [1, 256]"),
        (CompressedTensors(), compressed, "q.weight_zero_point holds zero points"),
        (asymmetric, compressed | {"weight_zero_point": None}, "q.weight_zero_point is missing"),
        (CompressedTensors(8), compressed, "q.weight_packed has shape [32, 32], expected [32, 64]"),
        (Fp8Block(), {"weight": weight.codes}, "q.weight has dtype torch.uint8"),
    ]
    for layout, tensors, message in cases:
        with refuses(message):
            layout.pack({f"q.{name}": t for name, t in tensors.items() if t is not None}, "q.")
    with refuses("bits is 3, expected 4 or 8"):
        Gptq(3)
    with refuses("codes holds 16, expected 0 to 15"):
        quantern.PackedWeight.from_codes(weight.codes + 1, weight.scales)
    with refuses("weight has int4 codes and group_size 128, expected int8 and 128"):
        Gptq(8).export(weight.packed())
    with refuses("weight has act-order, which AWQ cannot store"):
        Awq().export(random_weight(32, 256, device, act_order=True).packed())
    with refuses("the weight has 7 channels, expected a multiple of 8"):
        Awq().export(random_weight(7, 256, device).packed())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_rounding_is_within_half_a_step(device, any_dtype, bits, group_size, symmetric):
    weight = (0.02 * activations(40, 300, device=device)).to(any_dtype)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), 0.25
    packed = quantern.quantize_weight(weight, bits=bits, group_size=group_size, symmetric=symmetric)
    groups = torch.arange(300, device=device) // (300 if group_size == -1 else group_size)
    steps = packed.unpack().scales.double()[:, groups]
    values = packed.dequantize(torch.float32)
    assert ((values - weight.double()).abs() <= 0.5001 * steps).all()
    assert (steps > 0).all()
    assert not values[0].any()
    assert (
        steps[1:] <= 2.02 * weight[1:].double().abs().amax(1, keepdim=True) / (2**bits - 1)
    ).all()


def test_rounding_refuses_what_it_cannot_hold(device):
    weight = activations(8, 128, device=device)
    weight[5, 7] = torch.inf
    with refuses("weight has a value in row 5 that is NaN, infinite or too large"):
        quantern.quantize_weight(weight)


@pytest.mark.gpu
@pytest.mark.parametrize("code", ["int4", "int8"])
def test_both_backends_pack_the_same_bytes(code):
    weight = random_weight(77, 1000, "cpu", code, 64, act_order=True)
    layout, tensors = Gptq(weight.bits, 64), gptq_tensors(weight)
    on_gpu = layout.pack({name: tensor.cuda() for name, tensor in tensors.items()})
    assert_same_bits(on_gpu.data, layout.pack(tensors).data)


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize(("channels", "width"), [(16, 128), (552, 1000)])
def test_both_backends_pack_awq_alike(channels, width, group_size):
    """The GPU has its own way with the records that have no padding."""
    tensors = awq_tensors(random_weight(channels, width, "cpu", "int4", group_size))
    on_gpu = Awq(group_size).pack({name: tensor.cuda() for name, tensor in tensors.items()})
    assert_same_bits(on_gpu.data, Awq(group_size).pack(tensors).data)

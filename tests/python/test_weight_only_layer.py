import copy
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import quantern
from pass_tools import Compiled
from quantern import Awq, CompressedTensors, Fp8Block, Fp8Channel, Gptq, _chain
from quantern.bench import in_torch
from quantern.nn import FusedSequence, GatedMlp, NormLinear, WeightOnlyLinear
from schemas import Recorder
from tensors import activations, assert_same_bits, refuses
from weight_cases import assert_product, random_weight

# With the error that rounding normal weights to each gives.
LAYOUTS = {
    Awq(): 0.12,
    Gptq(8, 64): 0.01,
    Gptq(version=2): 0.13,
    CompressedTensors(4, 32, False): 0.1,
    CompressedTensors(8, -1): 0.01,
    Fp8Channel(): 0.03,
    Fp8Block(): 0.03,
}


def layer_of(outputs, inputs, device, layout=Awq(), bias=False):  # noqa: B008
    linear = torch.nn.Linear(inputs, outputs, bias, device=device, dtype=torch.bfloat16)
    return WeightOnlyLinear.from_linear(linear, layout)


def act_order_tensors(device):
    return Gptq().export(random_weight(64, 256, device, act_order=True).packed())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_quantizes_saves_and_loads(device, dtype, layout):
    linear = torch.nn.Linear(400, 136, device=device, dtype=dtype).requires_grad_(False)
    linear.weight.normal_(std=0.05)
    layer, x = (
        WeightOnlyLinear.from_linear(linear, layout),
        activations(5, 400, device=device, dtype=dtype),
    )
    values = layer.packed_weight.dequantize(torch.float32).double()
    assert (values - linear.weight).norm() < LAYOUTS[layout] * linear.weight.norm()
    assert_product(layer(x), x, values, linear.bias)

    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    assert set(state) <= {*layout.names, "bias"}
    fresh = WeightOnlyLinear(400, 136, layout, True, device=device, dtype=dtype)
    assert fresh(x).isnan().all()
    fresh.load_state_dict(state)
    assert_same_bits(fresh(x), layer(x))

    empty = WeightOnlyLinear(400, 136, layout, True, device="meta", dtype=dtype)
    shapes = [
        {name: (t.shape, t.dtype) for name, t in tensors.items()}
        for tensors in (empty.state_dict(), state)
    ]
    assert shapes[0] == shapes[1]
    empty.load_state_dict(state, assign=True)
    assert_same_bits(empty.to(device)(x), layer(x))


def test_holds_one_copy_and_never_stores_it(device):
    tensors = {f"up.{name}": t for name, t in act_order_tensors(device).items()}
    layer, x = (
        WeightOnlyLinear.from_checkpoint(Gptq(), tensors, "up."),
        activations(2, 256, device=device),
    )
    assert sum(buffer.nbytes for buffer in layer.buffers()) == 64 * 2 * 67 + 4 * 256
    file = io.BytesIO()
    torch.save(layer, file)
    assert bytes(layer.packed[:4].flatten().tolist()) not in file.getvalue()
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(layer), layer.half().float()):
        assert_same_bits(twin(x), quantern.weight_only_linear(x, Gptq().pack(tensors, "up.")))


def test_loading_refuses_what_does_not_fit(device):
    model = torch.nn.Sequential(WeightOnlyLinear(256, 32, Gptq(), device=device))
    state = {f"0.{name}": tensor for name, tensor in act_order_tensors(device).items()}
    with refuses("0.qweight is of a weight [64, 256], expected [32, 256]"):
        model.load_state_dict(state)
    with refuses("0.scales is missing"):
        model.load_state_dict({"0.qweight": state["0.qweight"]}, strict=False)
    with refuses('Missing key(s) in state_dict: "0.qweight"'):
        model.load_state_dict({"0.weight": torch.zeros(32, 256)})
    with refuses("expected assign=True"):
        model.to("meta").load_state_dict(state)


def test_reloading_keeps_the_addresses(device):
    layer = WeightOnlyLinear.from_checkpoint(Gptq(), act_order_tensors(device))
    held, state, x = (
        layer.packed_weight,
        act_order_tensors(device),
        activations(2, 256, device=device),
    )
    layer.load_state_dict(state)
    assert_same_bits(
        quantern.weight_only_linear(x, held), quantern.weight_only_linear(x, Gptq().pack(state))
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_merge(device, layout):
    layers = [layer_of(outputs, 144, device, layout, outputs == 128) for outputs in (256, 128, 72)]
    merged, x = WeightOnlyLinear.merge(*layers), activations(5, 144, device=device)
    values = torch.cat([layer.packed_weight.dequantize(torch.float32) for layer in layers])
    assert torch.equal(layout.pack(merged.state_dict()).dequantize(torch.float32), values)
    assert_product(merged(x), x, values.double(), F.pad(layers[1].bias, (256, 72)))


def test_merge_refuses_layers_that_differ(device):
    first, second = (
        WeightOnlyLinear.from_checkpoint(Gptq(), act_order_tensors(device)) for _ in range(2)
    )
    assert WeightOnlyLinear.merge(first, first).order.equal(first.order)
    with refuses("layer 1 has another g_idx"):
        WeightOnlyLinear.merge(first, second)
    with refuses("layer 1 has layout Awq"):
        WeightOnlyLinear.merge(first, layer_of(8, 256, device))
    with refuses("layer 1 would start inside a block of scales"):
        WeightOnlyLinear.merge(*[layer_of(8, 256, device, Fp8Block())] * 2)


def test_a_plain_layer_is_one_chain_for_any_number_of_tokens(device):
    weight = activations(256, device=device)
    output, qkv = layer_of(256, 256, device), layer_of(384, 256, device, bias=True)
    gate_up, down = layer_of(512, 256, device, Gptq()), layer_of(256, 256, device, Fp8Block())

    def plain(x, residual):
        residual = residual + output(x)
        residual = residual + down(
            in_torch.gated(gate_up(in_torch.rms_norm(residual, weight)), F.silu)
        )
        return qkv(in_torch.rms_norm(residual, weight)), residual

    sequence = FusedSequence(
        output, GatedMlp(NormLinear(weight, gate_up), down), NormLinear(weight, qkv)
    )
    compiled = Compiled(plain, dynamic=True)
    for tokens in (2, 3, 5, 7, 83):
        inputs = [activations(tokens, 256, device=device) for _ in range(2)]
        with Recorder() as recorder:
            expected = sequence(*inputs)
        assert [op for op, _ in recorder.calls] == [_chain.CHAIN]
        assert_same_bits(compiled(*inputs), expected)
        torch.testing.assert_close(expected, plain(*inputs), atol=0.1, rtol=0.05)
    linear = "weight_only_linear"
    fused = [name for name in compiled.fused if name != "split"]
    assert fused == [linear, "add+norm", linear, "silu", linear, "add+norm", linear]
    assert (compiled.chained, compiled.graphs, compiled.report.missed) == (["chain"], 1, [])


def test_the_functions_compile(device):
    layer, x = layer_of(64, 256, device), activations(5, 256, device=device)
    weight, tensors = layer.packed_weight, list(layer.state_dict().values())

    def run(x):
        out = quantern.weight_only_linear(x, weight, out=x.new_empty(5, 64))
        return out, quantern.weight_only_linear(x, weight), quantern.awq_linear(x, *tensors)

    assert_same_bits(torch.compile(run, fullgraph=True)(x), run(x))

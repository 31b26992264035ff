import pytest
import torch

import quantern
from pass_tools import Compiled
from quantern import _chain
from quantern.nn import Fp8BlockLinear, FusedSequence, GatedMlp, NormLinear
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import activations, assert_same_bits, refuses, weights


def linear(outputs, inputs, device, bias=None, **options):
    return Fp8BlockLinear.from_quantized(*weights(outputs, inputs, device), bias, **options)


@pytest.mark.parametrize("tokens", [0, 1, 5, 83])
def test_layers_give_the_bits_of_their_parts(device, dtype, tokens):
    x, residual = (activations(tokens, 256, device=device, dtype=dtype) for _ in range(2))
    weight, bias = (activations(width, device=device, dtype=dtype) for width in (256, 288))
    gate_up = linear(288, 256, device, bias)
    down = linear(72, 144, device, power_of_two_scales=True)
    first = NormLinear(weight, gate_up, 1e-5, unit_offset=True)
    original = residual.clone()

    def both(x):
        return gate_up(quantern.rms_norm(x, weight, 1e-5, unit_offset=True))

    assert_same_bits(first(x), both(x))
    assert_same_bits(GatedMlp(gate_up, down)(x), down(quantern.silu_mul(gate_up(x))))
    expected = down(quantern.gelu_mul(both(x + residual), "tanh")), x + residual
    assert_same_bits(GatedMlp(first, down, "gelu_tanh")(x, residual), expected)
    assert_same_bits(residual, original)


def test_a_sequence_is_one_call_like_the_pass_makes(device):
    weight, output = activations(256, device=device), linear(256, 256, device)
    mlp = GatedMlp(NormLinear(weight, linear(512, 256, device)), linear(256, 256, device))
    qkv = NormLinear(weight, linear(384, 256, device))
    sequence = FusedSequence(output, mlp, qkv)

    def run(x, residual):
        return qkv(*mlp(output(x), residual))

    inputs = [activations(5, 256, device=device) for _ in range(2)]
    with Recorder() as recorder:
        out = sequence(*inputs)
    assert [op for op, _ in recorder.calls] == [_chain.CHAIN]
    assert_same_bits(out, run(*inputs))
    assert_same_bits(sequence(inputs[0]), qkv(mlp(output(inputs[0]))))
    for function in (run, sequence):
        compiled = Compiled(function)
        assert_same_bits(compiled(*inputs), out)
        assert compiled.chained == ["chain"]


def test_bad_arguments(device):
    layer, x = linear(256, 256, device), activations(2, 256, device=device)
    with refuses("weight has shape [128], expected [256]"):
        NormLinear(x[0, :128], layer)
    with refuses("linear has k_offset 16"):
        NormLinear(x[0, 16:], layer.shard(1, 16, 256))
    with refuses("gate_up has 256 outputs, expected 512"):
        GatedMlp(layer, layer)
    with refuses("activation is 'relu'"):
        GatedMlp(layer, layer, "relu")
    with refuses("expected a NormLinear among the layers"):
        GatedMlp(layer, linear(8, 128, device))(x, x)
    with refuses("layers is ['ReLU']"):
        FusedSequence(torch.nn.ReLU())
    with refuses("x has dtype torch.float32"):
        NormLinear(x[0], layer)(x.float())


def test_merge_keeps_one_copy(device):
    bias = activations(128, device=device)
    layers = [linear(256, 144, device), linear(128, 144, device, bias), linear(72, 144, device)]
    x = activations(5, 144, device=device)
    quantern.set_batch_invariant(True)  # Otherwise the order of a sum may depend on N.
    try:
        expected = torch.cat([layer(x) for layer in layers], -1)
        merged = Fp8BlockLinear.merge(*layers)
        assert torch.equal(merged(x), expected)
        assert torch.equal(torch.cat([layer(x) for layer in layers], -1), expected)
    finally:
        quantern.set_batch_invariant(False)
    assert len({layer.weight.untyped_storage().data_ptr() for layer in (merged, *layers)}) == 1
    with refuses("layer 1 would start inside a block of scales"):
        Fp8BlockLinear.merge(layers[2], layers[0])
    with refuses("layer 1 has in_features 128, expected 144"):
        Fp8BlockLinear.merge(layers[0], linear(128, 128, device))


def test_a_chain_may_write_the_weights_of_a_later_step(device):
    x, source = activations(16, 4096, device=device), activations(512, 4096, device=device)
    chain = _chain.Chain()
    quantizer = (None, None, 128, 128, 0, quantern._flags.FP8_CODES)
    weight = chain.add(_chain.ROW_OP, 2, source, None, None, None, None, *quantizer)
    program = chain.program(chain.add(_chain.LINEAR, 1, x, *weight, None, 0, 0, 0))
    assert_schema_and_fake_hold(_chain.CHAIN, (chain.inputs, program))
    for _ in range(20):
        source.normal_()
        (out,) = _chain.CHAIN(chain.inputs, program)
        assert_same_bits(out, quantern.block_fp8_linear(x, *quantern.quantize_block_fp8(source)))
    with refuses("program is not that of a chain"):
        _chain.CHAIN(chain.inputs, program[:-3])


def test_a_chain_may_write_the_weight_of_a_later_norm(device):
    x, source = activations(4, 4096, device=device), activations(4096, device=device)

    def run(x, source):
        return quantern.rms_norm(x, quantern.hadamard(quantern.hadamard(source), 2048))

    compiled = Compiled(run)
    for _ in range(20):
        assert_same_bits(compiled(x, source.normal_()), run(x, source))
    assert compiled.chained == ["chain"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_chained_equals_unchained_over_ten_thousand_replays(tokens):
    weight = activations(2048, device="cuda")
    output, qkv = linear(2048, 2048, "cuda"), linear(3072, 2048, "cuda")
    gate_up, down = linear(3072, 2048, "cuda"), linear(2048, 1536, "cuda")

    def run(x, residual):
        for _ in range(2):
            residual = residual + output(x[:, :2048])
            residual = residual + down(
                quantern.silu_mul(gate_up(quantern.rms_norm(residual, weight)))
            )
            x = qkv(quantern.rms_norm(residual, weight))
        return x, residual

    inputs = activations(tokens, 3072, device="cuda"), activations(tokens, 2048, device="cuda")
    compiled = Compiled(run)
    compiled(*inputs)
    assert [name for name in compiled.chained if name != "slice"] == ["chain"]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for tensor in inputs:
            tensor.normal_()
        for out, expected in zip(compiled(*inputs), run(*inputs), strict=True):
            differences += (out != expected).sum()
    for _ in range(10_000):
        graph.replay()
    assert differences == 0


def test_an_unquantized_linear_joins_in(device):
    x, weight = activations(3, 256, device=device), activations(256, device=device)
    plain = torch.nn.Linear(256, 40, device=device, dtype=x.dtype)
    expected = quantern.linear(quantern.rms_norm(x, weight), plain.weight, plain.bias)
    assert_same_bits(NormLinear(weight, plain)(x), expected.detach())

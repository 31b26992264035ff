"""What the pass makes of each pattern: its nodes, and the bits of our unfused ops."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass

import quantern
from pass_tools import Compiled
from quantern import PerGroup, PerTensor, Static, compiler
from quantern.nn import Fp8BlockLinear
from row_cases import QUANTIZERS, quantizer_case
from tensors import activations, assert_same_bits, weights

WIDTH = 256


def linear(device, outputs=WIDTH, inputs=WIDTH, **options):
    offsets = {name: value for name, value in options.items() if name.endswith("offset")}
    return Fp8BlockLinear.from_quantized(*weights(outputs, inputs, device, **offsets), **options)


def units(x):
    wide = x.to(torch.float32)
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)


def llama_norm(x, weight):
    return weight * units(x).to(x.dtype)


def our_norm(x, weight, **options):
    return quantern.rms_norm(x, weight, 1e-5, **options)


# Each takes x, another tensor like it and a weight: as models write it, then with our ops.
FORMS = {
    "llama": ("norm", lambda x, y, w: llama_norm(x, w), lambda x, y, w: our_norm(x, w)),
    "no weight": ("norm", lambda x, y, w: units(x).to(x.dtype), lambda x, y, w: our_norm(x, None)),
    "gemma": (
        "norm",
        lambda x, y, w: (units(x) * (1.0 + w.float())).type_as(x),
        lambda x, y, w: our_norm(x, w, unit_offset=True),
    ),
    "rounding once": (
        "norm",
        lambda x, y, w: (units(x) * w.float()).type_as(x),
        lambda x, y, w: our_norm(x, w, round_once=True),
    ),
    "add": ("add+norm", lambda x, y, w: llama_norm(y + x, w), lambda x, y, w: our_norm(x + y, w)),
    "silu": ("silu", lambda x, y, w: F.silu(x) * y, lambda x, y, w: quantern.silu_mul(x, up=y)),
    "gelu": ("gelu", lambda x, y, w: y * F.gelu(x), lambda x, y, w: quantern.gelu_mul(x, up=y)),
    "gelu tanh": (
        "gelu",
        lambda x, y, w: F.gelu(x, approximate="tanh") * y,
        lambda x, y, w: quantern.gelu_mul(x, "tanh", up=y),
    ),
    "hadamard": ("hadamard", *[lambda x, y, w: quantern.hadamard(x, 64)] * 2),
}


def operands(device, dtype=torch.bfloat16):
    shapes = [(2, 3, WIDTH), (2, 3, WIDTH), (WIDTH,)]
    return [activations(*shape, device=device, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("written", ["plain", "ours"])
def test_prologue_into_a_linear(device, dtype, form, written):
    name, plain, ours = FORMS[form]
    layer, inputs = linear(device, power_of_two_scales=dtype == torch.half), operands(device, dtype)
    prologue = plain if written == "plain" else ours
    compiled = Compiled(lambda *inputs: layer(prologue(*inputs)))
    assert_same_bits(compiled(*inputs), layer(ours(*inputs)))
    assert (compiled.fused, compiled.chained) == ([f"{name}+quantize", "gemm"], ["chain"])
    assert not compiled.report.missed


@pytest.mark.parametrize("quantizer_name", QUANTIZERS)
def test_every_quantizer_is_carried_over(device, quantizer_name):
    quantizer = quantizer_case(quantizer_name, (2, 3, WIDTH), device)[0]
    forms = [FORMS[form] for form in ("add", "silu", "hadamard")]

    def run(column, *inputs):
        return tuple(quantern.quantize_rows(form[column](*inputs), quantizer) for form in forms)

    compiled, inputs = Compiled(functools.partial(run, 1)), operands(device)
    results, expected = compiled(*inputs), run(2, *inputs)
    assert_same_bits(results, expected)
    assert results[0][1].stride() == expected[0][1].stride()
    assert compiled.fused == [f"{form[0]}+quantize" for form in forms]


@pytest.mark.parametrize("form", ["llama", "gemma", "silu"])
def test_fp32(device, form):
    name, plain, ours = FORMS[form]
    compiled = Compiled(lambda *inputs: quantern.quantize_group_fp8(plain(*inputs)))
    inputs = operands(device, torch.float32)
    assert_same_bits(compiled(*inputs), quantern.quantize_group_fp8(ours(*inputs)))
    assert compiled.fused == [f"{name}+quantize"]


def test_other_readers_keep_their_values(device):
    layer, rounded = linear(device), linear(device, power_of_two_scales=True)

    def run(norm, x, y, weight):
        summed = x + y
        early = quantern.hadamard(summed)
        values = norm(summed, weight)
        return summed, early, values, layer(values), rounded(values), rounded(values)

    compiled, inputs = Compiled(functools.partial(run, llama_norm)), operands(device)
    assert_same_bits(compiled(*inputs), run(our_norm, *inputs))
    assert compiled.fused == ["add+norm+quantize", "hadamard", "gemm", "quantize", "gemm", "gemm"]


def test_linears_quantize_a_shared_input_once(device):
    layers = [linear(device, outputs, k_offset=32) for outputs in (256, 64, 72)]

    def run(x):
        return tuple(layer(x).unflatten(-1, (-1, 8)) for layer in layers)

    compiled, x = Compiled(run), operands(device)[0]
    assert_same_bits(compiled(x), run(x))
    assert [name for name in compiled.fused if name != "reshape"] == ["quantize", *["gemm"] * 3]
    assert compiled.chained == ["chain", *["reshape"] * 3]


def test_a_reshape_before_a_linear_moves_behind_it(device):
    layer, (x, _, weight) = linear(device, 64), operands(device)
    compiled = Compiled(lambda x: layer(llama_norm(x, weight).view(-1, WIDTH)), dynamic=True)
    assert_same_bits(compiled(x), layer(our_norm(x, weight).view(-1, WIDTH)))
    assert compiled.chained == ["chain", "reshape"]


def test_a_run_takes_columns_of_its_own_results(device):
    first, gate_up, down = linear(device, 384), linear(device, 512), linear(device)

    def run(x, gated):
        wide = first(x)
        gate, up = gate_up(wide[..., 128:]).chunk(2, -1)
        return down(gated(gate, up)), up, wide[..., :128]

    compiled, x = Compiled(lambda x: run(x, lambda g, u: F.silu(g) * u)), operands(device)[0]
    assert_same_bits(compiled(x), run(x, lambda g, u: quantern.silu_mul(g, up=u)))
    assert [name for name in compiled.chained if name not in ("slice", "split")] == ["chain"]


def test_foreign_ops_and_slices_of_rows_end_a_run(device):
    layer = linear(device)

    def run(x):
        return layer(layer(layer(layer(layer(layer(x)).flip(-1)))[:, 1:]))

    compiled, x = Compiled(run), operands(device)[0]
    assert_same_bits(compiled(x), run(x))
    assert compiled.chained == ["chain", "rev", "chain", "slice", "chain"]


def test_a_residual_that_is_updated_in_place(device):
    layer, (x, residual, weight) = linear(device), operands(device)

    def run(x, residual):
        for _ in range(2):
            x = layer(our_norm(x, weight, residual=residual))
        return x

    compiled, twin = Compiled(run), residual.clone()
    assert_same_bits((compiled(x, residual), residual), (run(x, twin), twin))
    assert compiled.chained == ["chain", "copy_"]


def test_near_misses_are_left_alone_and_reported(device):
    layer, shard = linear(device), linear(device, k_offset=16)
    counts = torch.full((2,), 3, device=device).int()

    def run(x, y, weight):
        rotated = quantern.hadamard(y)
        return (
            quantern.quantize_rows(our_norm(x, weight), PerTensor()),
            shard(quantern.hadamard(x)),
            quantern.quantize_rows(quantern.silu_mul(x, counts=counts), PerGroup()),
            quantern.quantize_rows(rotated, Static(rotated.float().amax())),
            layer(our_norm(y, weight)[:1]),
            layer(F.silu(x) * y[:1]),
        )

    compiled, inputs = Compiled(run), operands(device)
    assert_same_bits(compiled(*inputs)[:-1], run(*inputs)[:-1])
    assert not compiled.report.fused
    reasons = ["computed after", "span rows", "offset", "counts", "directly", "broadcast"]
    for reason, line in zip(reasons, compiled.report.missed, strict=True):
        assert reason in line


def test_one_graph_serves_every_token_count(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = linear(device, 512), linear(device)
            self.weight, self.eps = torch.nn.Parameter(activations(WIDTH, device=device)), 1e-5

        def forward(self, x, residual):
            residual = residual + x
            wide = residual.float()
            wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
            gate, up = self.gate_up(self.weight * wide.to(x.dtype)).chunk(2, -1)
            return self.down(F.silu(gate) * up), residual

    block = Block()
    compiled = Compiled(block, dynamic=True)
    for tokens in (5, 2, 3, 7, 8, 83):
        x, residual = (activations(tokens, WIDTH, device=device) for _ in range(2))
        both = block.gate_up(our_norm(x + residual, block.weight.detach()))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_same_bits(
                compiled(x, residual), (block.down(quantern.silu_mul(both)), x + residual)
            )
    assert compiled.chained == ["chain"]


class Counting(CustomGraphPass):
    def __init__(self, key):
        self.key, self.calls = key, 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return self.key


def test_an_installed_pass_still_runs(device):
    layer, x = linear(device), operands(device)[0]
    in_config, in_options = Counting("a"), Counting("b")
    with torch._inductor.config.patch(post_grad_custom_post_pass=in_config):
        Compiled(layer)(x)
    Compiled(layer, options={"post_grad_custom_post_pass": in_options})(x)
    assert (in_config.calls, in_options.calls) == (1, 1)


def test_cache_key_follows_the_earlier_pass():
    keys = [compiler.Pass(earlier).uuid() for earlier in (None, Counting("a"), Counting("b"))]
    assert all(keys)
    assert len(set(keys)) == 3
    assert compiler.Pass(lambda graph: None).uuid() is None


def test_explain(device):
    layer, (x, _, weight) = linear(device), operands(device)
    for _ in range(2):  # A cached graph would have nothing to say.
        report = str(compiler.explain(lambda x: layer(llama_norm(x, weight)), x))
        assert "RMSNorm with the quantizer of 1 reader" in report
        assert "row op, GEMM" in report

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import quantern
from quantern.nn import Fp8BlockLinear
from schemas import assert_schema_and_fake_hold
from tensors import activations, assert_same_bits, weights


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_token_count(device):
    layers = [Fp8BlockLinear.from_quantized(*weights(256, 256, device)) for _ in range(2)]
    model = torch.nn.Sequential(*layers)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (2, 3, 5, 7, 16, 83, 1):
        x = activations(tokens, 256, device=device)
        assert_same_bits(compiled(x), model(x))
        assert counter.frame_count == (2 if tokens == 1 else 1)  # torch specializes on 1.
    calls = {node.target for node in counter.graphs[0].graph.nodes if node.op == "call_function"}
    assert calls == {torch.ops.quantern.block_fp8_linear.default}


@pytest.mark.parametrize("layout", ["row", "column", "column_padded"])
def test_quantizer_into_gemm(device, layout):
    weight = weights(72, 384, device)

    def linear(x):
        a = quantern.quantize_group_fp8(x, scale_layout=layout, power_of_two_scales=True)
        return quantern.block_fp8_gemm(*a, *weight, out_dtype=torch.float16)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(linear, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 2, 8, 83):
        x = activations(tokens, 384, device=device)
        assert_same_bits(compiled(x), linear(x))
    assert counter.frame_count == 1


def test_out_argument_and_overlap_option(device):
    weight, x = weights(64, 128, device), activations(5, 128, device=device)
    buffer = x.new_zeros(5, 128)

    @torch.compile(fullgraph=True)
    def into_half(x, buffer):
        quantern.block_fp8_linear(x, *weight, out=buffer[:, 64:], overlap=quantern.Overlap.NONE)

    into_half(x, buffer)
    assert_same_bits(buffer[:, 64:], quantern.block_fp8_linear(x, *weight))
    assert not buffer[:, :64].any()


def test_batch_invariant_mode_recompiles():
    counter = CompileCounterWithBackend("eager")
    layer = torch.compile(Fp8BlockLinear(128, 8), backend=counter, fullgraph=True)
    for enabled in (True, False):
        quantern.set_batch_invariant(enabled)
        layer(activations(2, 128, device="cpu"))
    assert counter.frame_count == 2


def test_schemas_and_fakes_tell_the_truth(device):
    ops = torch.ops.quantern
    x, weight = activations(2, 3, 272, device=device), weights(130, 272, device)
    a, out = quantern.quantize_group_fp8(x), x.new_zeros(2, 3, 130)
    calls = [
        (ops.block_fp8_gemm, (*a, *weight, None, 0, 0, 16)),
        (ops.block_fp8_gemm_out, (out.clone(), *a, *weight, None, 0, 0, 0)),
        (ops.block_fp8_linear, (x, *weight, None, 0, 0, 0)),
        (ops.block_fp8_linear_out, (out.clone(), x, *weight, None, 0, 0, 0)),
    ]
    for op, arguments in calls:
        assert_schema_and_fake_hold(op.default, arguments)


_COMPILE_ONCE = """
import json, sys, torch, quantern
from torch._dynamo.utils import counters
linear = torch.nn.Linear(256, 64, device=sys.argv[1], dtype=torch.bfloat16)
layer = quantern.nn.Fp8BlockLinear.from_linear(linear)
model = lambda x: layer(quantern.hadamard(x))
model = torch.compile(model, backend=sys.argv[2], fullgraph=True, dynamic=True)
model(linear.weight.detach()[:5].clone())
print(json.dumps(counters["inductor"] | counters["aot_autograd"]))
"""


@pytest.mark.parametrize("backend", ["inductor", "quantern"])
def test_second_process_hits_the_caches(device, backend, tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", _COMPILE_ONCE, device, backend]
    first, second = (
        json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
    )
    assert (first["autograd_cache_miss"], first["fxgraph_cache_miss"]) == (1, 1)
    assert (second["autograd_cache_hit"], second["fxgraph_cache_hit"]) == (1, 1)
    assert not [name for name in first | second if "bypass" in name]

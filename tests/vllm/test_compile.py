"""Our pass within vLLM's compiled graphs, and vLLM's cache of them."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.config.utils import Range

import harness
import prologue_reference
import quantern
from checkpoints import DENSE, Checkpoint
from quantern import compiler
from quantern.vllm_plugin.fusion import QuanternPass
from tensors import activations, assert_same_bits

IR = torch.ops.vllm_ir


def _run(folder, *arguments):
    script = Path(__file__).with_name("compiled_run.py")
    subprocess.run(
        [sys.executable, script, folder, *arguments], check=True, stderr=subprocess.STDOUT
    )
    return json.loads((folder / "result").read_text())


@harness.on_the_cpu
def test_off_on_off_on_against_one_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    # A chain before, between and after the two attentions, and no other call.
    for compiled in (True, False):
        assert _run(tmp_path, "dense") == {"calls": {}, "compiled": compiled}
        on = _run(tmp_path, "dense", "quantern")
        assert on == {"calls": {"chain": 3}, "compiled": compiled}


def test_a_model_with_mla_and_experts(tmp_path):
    calls = _run(tmp_path, "mla", "quantern")["calls"]
    assert (calls["mla_decode"], calls["write_mla_cache"], calls["moe"]) == (2, 2, 1)
    assert calls["chain"] >= 3


@pytest.mark.usefixtures("one_rank")
def test_the_caches_key_has_our_version(tmp_path, monkeypatch, request):
    config, _ = harness.load(Checkpoint(tmp_path, DENSE, "awq"), enforce_eager=False)
    key = getattr(config, "compile_factors", None) or config.compute_hash
    before = key()
    assert key() == before
    request.addfinalizer(compiler._source_digest.cache_clear)
    compiler._source_digest.cache_clear()
    monkeypatch.setattr(metadata, "version", lambda name: "9.9")
    assert key() != before


def _traced(function, *tensors, earlier=None):
    """The graph after our pass, and the names of its ops."""
    with FakeTensorMode() as mode:
        module = make_fx(function)(*map(mode.from_tensor, tensors))
    with pass_context(Range(1, 8)):
        QuanternPass(earlier)(module.graph)
    module.recompile()
    ops = [node.target for node in module.graph.nodes]
    return module, [op.name() for op in ops if isinstance(op, torch._ops.OpOverload)]


def _tensors(weight_dtype=torch.bfloat16):
    x, residual = activations(2, 5, 256, device=harness.DEVICE)
    weight = activations(256, device=harness.DEVICE, dtype=weight_dtype)
    return x, residual, weight, *quantern.quantize_block_fp8(activations(256, 256, device=x.device))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_a_norm_joins_the_linear_after_it(weight_dtype):
    def block(x, residual, weight, *matrix):
        normalized, total = IR.fused_add_rms_norm(x, residual, weight, 1e-5)
        return normalized, total, quantern.block_fp8_linear(normalized, *matrix)

    x, residual, weight, *matrix = tensors = _tensors(weight_dtype)
    module, ops = _traced(block, *tensors)
    assert ops == ["quantern::chain"]
    normalized, total, out = module(*tensors)
    assert_same_bits((total, out), (x + residual, quantern.block_fp8_linear(normalized, *matrix)))
    prologue_reference.assert_within(normalized, *prologue_reference.rms_norm(total, weight, 1e-5))


def test_norms_that_stay():
    def block(x, _, weight, *matrix):
        partial = IR.rms_norm(x, weight, 1e-5, 128)
        heads = quantern.block_fp8_linear(partial, *matrix).view(5, 2, 128)
        return IR.rms_norm(heads, None, 1e-5)

    assert _traced(block, *_tensors())[1].count("vllm_ir::rms_norm") == 2


@pytest.mark.usefixtures("one_rank")
def test_an_earlier_fusion_keeps_its_norm(tmp_path):
    """vLLM's all-reduce fusion needs several GPUs. It runs before ours, as a user's pass does."""

    def take_norm(graph):
        for node in graph.find_nodes(op="call_function", target=IR.rms_norm.default):
            node.target, node.args = torch.ops.aten.clone.default, node.args[:1]

    def block(x, _, weight, *matrix):
        return quantern.block_fp8_linear(IR.rms_norm(x, weight, 1e-5), *matrix)

    earlier = CallableInductorPass(take_norm)
    _, ops = _traced(block, *_tensors(), earlier=earlier)
    assert ops == ["aten::clone", "quantern::block_fp8_linear"]

    settings = {"inductor_compile_config": {"post_grad_custom_post_pass": earlier}}
    checkpoint = Checkpoint(tmp_path, DENSE, "awq")
    config, _ = harness.load(checkpoint, enforce_eager=False, compilation_config=settings)
    ours = config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"]
    assert ours.earlier.uuid() == earlier.uuid()

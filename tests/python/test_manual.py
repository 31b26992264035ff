"""Runs the manual's examples, and checks its links and tables."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantern
import update_docs
from attention_cases import attention_case
from manual import PAGES, examples, run, text_of
from model_cases import tiny
from quantern.nn import Fp8BlockLinear
from real_models import MODEL, text_for
from tables import TABLES
from tensors import activations, assert_same_bits

WIDTH = 1152


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def given(device):
    """What the examples of a single layer take for granted."""
    linear = torch.nn.Linear(WIDTH, 384, bias=False, device=device, dtype=torch.bfloat16)
    return {"linear": linear, "x": activations(5, WIDTH, device=device), "bias": None}


def assert_near(actual, expected, bound):
    assert (actual.float() - expected.float()).norm() <= bound * expected.float().norm()


def block_layer(inputs, outputs, device):
    return Fp8BlockLinear.from_linear(torch.nn.Linear(inputs, outputs, False, device))


def without_last_lines(example, count):
    return "".join(example.splitlines(keepends=True)[:-count])


def test_readme(capsys):
    (example,) = examples("README.md")
    text_for(MODEL, "cpu")
    names = run(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL))
    expected = names["linear"](names["x"])
    assert float((names["y"] - expected).norm() / expected.norm()) == pytest.approx(0.036, abs=2e-3)
    assert capsys.readouterr().out.startswith("tensor([[")


def test_transformers(tmp_path, monkeypatch):
    generating, quantizing = examples("transformers.md")
    monkeypatch.chdir(tmp_path)
    text_for(MODEL, "cpu")
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    run(quantizing, model=plain)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained("folder")
    smaller = generating.replace("Qwen/Qwen3-8B-FP8", "folder").replace("=100", "=3")
    names = run(smaller)
    assert "WeightOnlyLinear" in str(names["model"])
    assert names["tokens"].shape[1] == names["inputs"].input_ids.shape[1] + 3


def test_block_fp8(device, given):
    loading, sharding, merging, functions, invariance = examples("ops.md")
    x, (codes, scales) = given["x"], quantern.quantize_block_fp8(given["linear"].weight)
    sizes = {"in_features": WIDTH, "out_features": 384}
    layer = run(loading.replace("cuda", device), **given, **sizes, codes=codes, scales=scales)[
        "layer"
    ]
    assert_near(layer(x), given["linear"](x), 0.05)
    assert_same_bits(run(functions, **given)["y"], layer(x))
    assert_same_bits(run(without_last_lines(functions, 1), **given)["y"], layer(x))

    shards = run(sharding, layer=layer)
    assert_near(shards["gate"](x), layer(x)[:, 192:], 0.004)
    assert_near(shards["down"](x[:, 576:]), given["linear"](F.pad(x[:, 576:], (576, 0))), 0.05)

    widths = {"q_proj": 4096, "k_proj": 1024, "v_proj": 1024}
    parts = {name: block_layer(WIDTH, width, device) for name, width in widths.items()}
    assert_near(run(merging, x=x, **parts)["k"], parts["k_proj"](x), 0.004)

    try:
        run(invariance)
        assert quantern.is_batch_invariant()
    finally:
        quantern.set_batch_invariant(False)


def test_scaled(given):
    layers, functions = examples("scaled.md")
    linear, x = given["linear"], given["x"]
    weight, weight_scale = quantern.quantize_channels(linear.weight)
    y = run(layers, **given, weight=weight, weight_scale=weight_scale)["y"]
    assert_near(y, linear(x), 0.02)
    names = run(functions, **given, router=linear)
    assert_same_bits(names["y"], y)
    assert_same_bits(run(without_last_lines(functions, 2), **given)["y"], y)
    assert_near(names["logits"], x.float() @ linear.weight.float().T, 1e-5)


def test_weight_only(given):
    layers, functions = examples("weight-only.md")
    linear, x, prefix = given["linear"], given["x"], "model.layers.0.mlp.up_proj."
    layout, awq = quantern.Gptq(), quantern.Awq()
    stored = layout.export(layout.quantize(linear.weight))
    given |= {"tensors": {prefix + name: tensor for name, tensor in stored.items()}}
    assert_near(run(layers, **given)["y"], linear(x), 0.1)

    # Its lines are alternatives, for different weights that each have `scales`.
    packing, multiplying = functions.split("\n\n")
    codes, scales, zero_points, *_ = (
        quantern.CompressedTensors(8, -1, False).quantize(linear.weight).unpack()
    )
    parts = {"codes": codes, "scales": scales, "zero_points": zero_points}
    weight = run(packing, **given, **parts, layout=layout, prefix=prefix)["weight"]
    names = run(multiplying, **given, **awq.export(awq.quantize(linear.weight)), weight=weight)
    assert_near(names["y"], linear(x), 0.1)
    assert_near(names["values"], linear.weight, 0.01)


def test_row_ops(device):
    (example,) = examples("row-ops.md")
    x, residual, gate_up = activations(3, 4, 256, device=device)
    before, total = x.clone(), x + residual
    names = run(example, x=x, weight=torch.ones_like(x[0]), residual=residual, gate_up=gate_up)
    assert_near(names["y"], F.rms_norm(before, [256]), 0.004)
    assert_near(names["codes"].float() * names["scales"], before, 0.04)
    assert_same_bits((residual, x), (total, quantern.hadamard(before, 128)))


def test_the_pass(device, capsys):
    compiling, explaining, _ = examples("compile.md")
    model = quantern.quantize(tiny("Qwen3", num_hidden_layers=1).to(device), "fp8-block")
    input_ids = torch.arange(6, device=device)[None]
    compiled = run(compiling, model=model)["model"]
    assert_near(compiled(input_ids).logits, model(input_ids).logits, 0.05)
    run(explaining, model=model, input_ids=input_ids)
    assert "fused" in capsys.readouterr().out.lower()


def test_fused_layers(device):
    *_, example = examples("compile.md")
    layers = {
        f"{name}_proj": block_layer(128, 128, device)
        for name in ("q", "k", "v", "o", "gate", "up", "down")
    }
    norm = torch.nn.RMSNorm(128, device=device, dtype=torch.bfloat16)
    x, residual, attended = activations(3, 4, 128, device=device)
    layers["next_qkv"] = quantern.nn.NormLinear(norm.weight, copy.deepcopy(layers["q_proj"]))
    given = layers | {"input_norm": norm, "post_norm": norm, "attention": lambda x: x[:, :128]}
    given |= {"x": x, "residual": residual, "attended": attended}
    names, earlier = run(example, **given), run(without_last_lines(example, 1), **given)
    expected = layers["next_qkv"](*names["mlp"](layers["o_proj"](attended), earlier["residual"]))
    assert_same_bits((names["x"], names["residual"]), expected)


def test_the_attention_step(device):
    (example,) = examples("attention.md")
    given, _ = attention_case([5, 2], 32, 8, 128, device)
    expected = quantern.attention_step(**given | {"softmax_scale": 128**-0.5})
    qkv = torch.cat([given.pop(name) for name in "qkv"], 1).flatten(1)
    weights = {"q_weight": given["q_norm"], "k_weight": given["k_norm"]}
    assert_same_bits(run(example, **given, **weights, qkv=qkv, batch=2)["out"], expected)
    assert given["lengths"].tolist() == [6, 3]


def test_experts():
    (example,) = examples("moe.md")
    names = run(example)
    ids, x = names["ids"].long(), names["x"].float()
    gate, up = torch.einsum("tkch,th->tkc", names["gate_up"][ids], x).chunk(2, -1)
    hidden = F.silu(gate) * up * names["weights"][..., None]
    assert_near(names["y"], torch.einsum("tkhi,tki->th", names["down"][ids], hidden), 0.08)


def test_compatible_functions():
    (example,) = examples("vllm.md")
    assert callable(run(example)["ops"].cutlass_scaled_mm)


def test_no_other_page_has_an_example():
    run_above = re.findall(r'examples\("(.+)"\)', Path(__file__).read_text(encoding="utf-8"))
    assert {page for page in PAGES if examples(page)} == {
        *run_above,
        "mla.md",
    }  # test_mla_module.py


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target.name).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_tables_are_those_of_the_results():
    pages = [path.read_text(encoding="utf-8") for path in update_docs.PAGES]
    assert pages == [update_docs.updated(page) for page in pages], "run bench/update_docs.py"
    marks = update_docs.MARKED_TABLE.findall("".join(pages))
    assert sorted(name for _, name in marks) == sorted(TABLES)

"""`quantern.quantize`, and what `save_pretrained` then writes."""

import copy
import gc
import itertools
import os
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import quantern
from model_cases import Folder, assert_close_logits, logits_of, tiny
from quantern.models.quality import dequantized
from quantern.models.rounding import SCHEMES
from tensors import assert_same_bits, refuses

# What rounding costs two layers.
NOISE = {"fp8-block": 0.16, "fp8-dynamic": 0.16, "int8": 0.05, "w8a16": 0.03, "w4a16": 0.5}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", ["Qwen3", "Qwen3VLMoe", "DeepseekV3", "Mixtral"])
def test_rounding_in_place_and_while_loading_agree(device, tmp_path, name, scheme):
    model = tiny(name).to(device)
    model.save_pretrained(tmp_path / "plain")
    expected = logits_of(model)
    assert quantern.quantize(model, scheme) is model
    logits = logits_of(model)
    assert_close_logits(logits, expected, NOISE[scheme])
    left = [key for key, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert left == ["lm_head"]
    assert not any("experts" in key for key, _ in model.named_parameters())

    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    for source in ((tmp_path / "saved",), (tmp_path / "plain", scheme)):
        assert_same_bits(logits_of(quantern.from_pretrained(*source, device=device)), logits)


@pytest.mark.parametrize(
    ("name", "scheme"),
    # It has no reader for INT8 experts.
    [("Qwen3", "int8"), *itertools.product(["Qwen3", "Qwen3Moe"], sorted({*SCHEMES} - {"int8"}))],
)
def test_transformers_loads_the_checkpoint_by_itself(tmp_path, name, scheme):
    pytest.importorskip("compressed_tensors")
    model = quantern.quantize(
        tiny(name, torch.bfloat16), scheme, skip=["layers.1.self_attn.o_proj"]
    )
    model.save_pretrained(tmp_path)
    assert "quantern" not in (tmp_path / "config.json").read_text()
    options = {}
    if scheme == "fp8-block":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    other, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    with dequantized(model):
        assert_close_logits(logits_of(other), logits_of(model), 0.12 if "dyn" in scheme else 0.05)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("q_proj", 2),
        (["qkv_proj"], 6),
        (["layers.0.mlp"], 3),
        (["model.layers.1.self_attn.o_proj", "re:.*0.*down"], 2),
    ],
)
def test_skip_takes_whole_segments_fused_names_and_patterns(skip, left):
    model = quantern.quantize(tiny("Qwen3"), "int8", skip=skip).model
    assert sum(type(module) is torch.nn.Linear for module in model.modules()) == left


def test_skipping_the_router_leaves_gate_proj_quantized():
    model = quantern.quantize(tiny("DeepseekV3"), "w8a16", skip=["mlp.gate"])
    assert hasattr(model.model.layers[0].mlp, "gate_up_proj")


def test_any_module(device):
    first, tied = torch.nn.Linear(96, 50), torch.nn.Linear(64, 64)
    model = torch.nn.Sequential(first, torch.nn.Linear(50, 64), tied, tied).to(device).bfloat16()
    x = torch.randn(3, 96, device=device).bfloat16()
    expected = model(x)
    quantern.quantize(model, "w4a16")
    assert [type(layer) is torch.nn.Linear for layer in model] == [False, True, True, True]
    assert model[0].layout.group_size == 32
    assert (model(x) - expected).norm() < 0.1 * expected.norm()


def test_refusals_leave_the_model_as_it_was():
    model = tiny("Qwen3")
    model.model.layers[1].mlp.down_proj.weight.data[5, 5] = torch.inf
    for arguments, skip, message in [
        ((model, "w4"), (), "scheme is 'w4'"),
        ((model, "int8"), ["mlp.gate"], "skip has 'mlp.gate'"),
        ((model, "int8"), ["layers"], "the model has nothing to quantize"),
        ((model, "int8"), (), "model.layers.1.mlp.down_proj.weight has NaN or an infinity"),
        ((tiny("Qwen3", torch.float32), "int8"), (), "q_proj.weight has dtype torch.float32"),
        ((quantern.quantize(tiny("Qwen3"), "int8"), "int8"), (), "quantized already"),
    ]:
        with refuses(message):
            quantern.quantize(*arguments, skip=skip)
    assert sum(type(module) is torch.nn.Linear for module in model.modules()) == 15


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_a_failed_save_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    tiny("Qwen3").save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "notes.txt").write_text("mine")
    before, model = contents(tmp_path), quantern.quantize(tiny("Qwen3"), "int8")

    def failing(function, call):
        calls = iter(range(100))

        def run(*arguments, **options):
            if next(calls) == call:
                raise OSError("No space left on device")
            return function(*arguments, **options)

        return run

    steps = [(transformers.modeling_utils, "safe_save_file", 1), (os, "fsync", 0)]
    for owner, name, call in [*steps, (Path, "rename", 2), (Path, "rename", len(before) + 1)]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing(getattr(owner, name), call))
            with pytest.raises(OSError, match="No space"):
                model.save_pretrained(tmp_path, max_shard_size="200KB")
        assert contents(tmp_path) == before

    model.save_pretrained(tmp_path)
    kept = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert contents(tmp_path).keys() == kept
    again = quantern.from_pretrained(tmp_path, device="cpu")
    again.save_pretrained(tmp_path, max_shard_size="200KB")
    assert "model.safetensors" not in contents(tmp_path)
    assert_same_bits(logits_of(quantern.from_pretrained(tmp_path, device="cpu")), logits_of(model))


def test_a_copy_saves_itself_and_del_frees_the_weights(tmp_path):
    model = quantern.quantize(tiny("Qwen3"), "w4a16")
    other = copy.deepcopy(model)
    assert_same_bits(logits_of(pickle.loads(pickle.dumps(model))), logits_of(model))
    assert_same_bits(logits_of(other), logits_of(model))
    other.model.norm.weight.data.zero_()
    other.save_pretrained(tmp_path)
    assert not Folder(tmp_path).tensors["model.norm.weight"].any()
    weights = weakref.ref(model.model.layers[0].mlp.gate_up_proj.layer)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()

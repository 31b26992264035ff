"""Checkpoints that other libraries wrote, against their dequantized twins."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import quantern
from model_cases import (
    ARCHITECTURES,
    WRITERS,
    Folder,
    assert_close_logits,
    logits_of,
    quantized_pair,
    tiny,
)
from quantern.models.merging import MergedLinear
from quantern.models.quality import dequantized
from tensors import assert_same_bits, refuses

Q = "model.layers.0.self_attn.q_proj"
# What the input's rounding costs two layers. A wrong scale or order costs about 1.
NOISE = {"fp8": 0.12, "block": 0.12, "w8a8-static": 0.15, "w8a8": 0.04}


def kinds_of(model):
    return [type(module).__name__ for module in model.modules()]


def check_pair(folder, twin, writer, device):
    model = quantern.from_pretrained(folder.path, device=device)
    expected, logits = logits_of(twin), logits_of(model)
    assert isinstance(model, type(twin))
    assert_close_logits(logits, expected, next((NOISE[n] for n in NOISE if n in writer), 0.005))
    with dequantized(model):
        assert_close_logits(logits_of(model), expected, 0.005)

    model.save_pretrained(folder.path.parent / "again")
    again = Folder(folder.path.parent / "again")
    assert again.config["quantization_config"] == folder.config["quantization_config"]
    assert again.tensors.keys() == folder.tensors.keys()
    for key, tensor in folder.tensors.items():
        assert torch.equal(again.tensors[key].double().flatten(), tensor.double().flatten()), key
    return model


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_matches_its_twin_and_saves_what_it_loaded(device, tmp_path, name, writer):
    model = check_pair(*quantized_pair(name, writer, tmp_path), writer, device)
    kinds = kinds_of(model)
    assert ("MergedLinear" in kinds) == ("random" not in writer)
    if "Moe" in name or "Deepseek" in name:
        is_looped = any(part in writer for part in ("static", "w8", "order", "hadamard", "random"))
        assert ("LoopedExperts" in kinds) == is_looped
        assert len({"LoopedExperts", "Fp8Experts", "WeightOnlyExperts"} & set(kinds)) == 1


@pytest.mark.parametrize("writer", ["fp8-block", "awq"])
@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_biases_and_other_names_of_experts(device, tmp_path, name, writer):
    check_pair(*quantized_pair(name, writer, tmp_path), writer, device)


@pytest.fixture
def folder(tmp_path):
    return quantized_pair("Qwen3Moe", "fp8-block", tmp_path)[0]


def loaded(folder, **options):
    return quantern.from_pretrained(folder.write(), device="cpu", **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts(folder, transposed):
    expected = logits_of(loaded(folder))
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            for suffix in ("", "_scale_inv"):
                keys = [
                    f"{prefix}.{e}.{part}_proj.weight{suffix}" for e in range(4) for part in parts
                ]
                stacked = torch.cat([folder.tensors.pop(key) for key in keys]).unflatten(0, (4, -1))
                folder.tensors[f"{prefix}.{stack}{suffix}"] = stacked.mT if transposed else stacked
    assert_same_bits(logits_of(loaded(folder)), expected)


def test_shards_and_16_bit_scales(folder):
    scales = {key: t.bfloat16() for key, t in folder.tensors.items() if key.endswith("_inv")}
    folder.tensors |= {key: tensor.float() for key, tensor in scales.items()}
    expected = logits_of(loaded(folder))
    (folder.path / "model.safetensors").unlink()
    # A weight and its scale end up in different files.
    places = {key: f"{index % 3}.safetensors" for index, key in enumerate(sorted(folder.tensors))}
    for file in set(places.values()):
        shard = {key: t for key, t in (folder.tensors | scales).items() if places[key] == file}
        save_file(shard, folder.path / file)
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder.path / "model.safetensors.index.json").write_text(index)
    assert_same_bits(logits_of(quantern.from_pretrained(folder.path, device="cpu")), expected)
    (folder.path / "1.safetensors").unlink()
    with pytest.raises(OSError, match=r"1\.safetensors"):
        quantern.from_pretrained(folder.path)


@pytest.mark.parametrize(
    "skipped",
    [
        {"modules_to_not_convert": ["mlp.gate", "lm_head", Q]},
        {"ignored_layers": ["gate", "q_proj"]},
        {"modules_to_not_convert": ["re:.*gate$", "model.layers.0.self_attn.qkv_proj"]},
        {"modules_to_not_convert": None},
    ],
)
def test_the_stored_tensors_decide_what_is_skipped(folder, skipped):
    del folder.tensors[f"{Q}.weight_scale_inv"]
    folder.tensors[f"{Q}.weight"] = torch.randn(256, 128).half()
    folder.config["quantization_config"] |= skipped
    model = loaded(folder)
    assert torch.equal(model.get_submodule(Q).weight, folder.tensors[f"{Q}.weight"])
    assert kinds_of(model).count("Fp8Experts") == 2
    assert kinds_of(model).count("Fp8BlockLinear") == 5


def test_a_config_under_the_text_model_and_tied_embeddings(tmp_path):
    folder, _ = quantized_pair("Qwen3VL", "fp8-block", tmp_path)
    folder.tensors["lm_head.weight"] = (
        folder.tensors["model.language_model.embed_tokens.weight"] + 0
    )
    expected = logits_of(loaded(folder))
    del folder.tensors["lm_head.weight"]
    folder.config["text_config"]["quantization_config"] = folder.config.pop("quantization_config")
    folder.config["tie_word_embeddings"] = True
    model = loaded(folder)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_bits(logits_of(model), expected)


def test_each_group_and_override_keeps_its_scheme(tmp_path):
    (four, _), (eight, _) = (
        quantized_pair("Qwen3", writer, tmp_path / writer) for writer in ("ct-w4a16", "ct-w8a8")
    )
    four.tensors = {key: t for key, t in four.tensors.items() if Q not in key}
    four.tensors |= {key: t for key, t in eight.tensors.items() if Q in key}
    (group,) = eight.config["quantization_config"]["config_groups"].values()
    four.config["quantization_config"]["config_groups"]["q"] = group | {
        "targets": ["re:.*0.*q_proj"]
    }
    assert kinds_of(loaded(four)).count("ScaledLinear") == 1

    gptq, _ = quantized_pair("Qwen3", "gptq", tmp_path)
    wide = quantern.nn.WeightOnlyLinear.from_linear(torch.nn.Linear(128, 256), quantern.Gptq(8, 32))
    gptq.tensors |= {k: t for k, t in wide.state_dict(prefix=f"{Q}.").items() if "bias" not in k}
    gptq.config["quantization_config"]["dynamic"] = {
        r"+:.*\.0\..*q_proj": {"bits": 8, "group_size": 32}
    }
    assert loaded(gptq).get_submodule(Q).layout == quantern.Gptq(8, 32)


def test_cache_scales_survive_a_save(folder, tmp_path):
    folder.tensors["model.layers.0.self_attn.k_scale"] = torch.tensor([0.5])
    model = loaded(folder)
    model.save_pretrained(tmp_path / "again")
    assert Folder(tmp_path / "again").tensors["model.layers.0.self_attn.k_scale"] == 0.5


EXPERT = "model.layers.1.mlp.experts.3.up_proj"
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{Q}.weight_scale_inv", None, f"{Q}: weight_scale_inv is missing"),
        (f"{EXPERT}.weight_scale_inv", None, f"{EXPERT}: weight_scale_inv is missing"),
        (f"{EXPERT}.weight", None, f"{EXPERT}: weight is missing"),
        (f"{Q}.weight", lambda weight: weight.half(), f"{Q}: weight has dtype torch.float16"),
        (f"{Q}.weight_scale_inv", lambda scales: scales.T, "size mismatch for weight_scale_inv"),
        (f"{Q}.weight", lambda weight: weight[:200], "shape [200, 128], expected [256, 128]"),
        (f"{Q}.bias", lambda _: torch.ones(256), f"{Q}: bias is given"),
        (f"{Q}.input_scale", lambda _: torch.ones(1), f"{Q}: input_scale is given"),
        ("model.norm.weight", None, "lacks 1 tensors, such as model.norm.weight"),
        ("model.norm.weight", lambda norm: norm[:1], "model.norm.weight has shape [1]"),
        ("lm_head.weight", lambda weight: weight.to(FP8), "lm_head: weight_scale_inv is missing"),
        ("model.embed_tokens.weight", lambda weight: weight.to(FP8), "of a quantized Embedding"),
        ("model.layers.0.mlp.gate.weight", lambda weight: weight.to(FP8), "gate.weight is of a"),
    ],
)
def test_wrong_tensors_are_named(folder, key, change, message):
    tensor = folder.tensors.pop(key, None)
    if change:
        folder.tensors[key] = change(tensor)
    with refuses(message):
        loaded(folder)


def _group(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs} | more
    return {"quant_method": "compressed-tensors", "format": "float-quantized"} | {
        "config_groups": {"all": group}
    }


_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "is stored quantized, but there is no quantization_config"),
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes', expected 'fp8' or"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size [64, 64]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2', expected 'e4m3'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv', expected 'gemm'"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3, expected 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4}, "qweight is missing"),
        (_group(_CHANNELS | {"num_bits": 4}), "num_bits 4, expected 8"),
        (_group(_CHANNELS, format="nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (_group(_CHANNELS, _CHANNELS | {"dynamic": True}), "strategy 'channel', expected 'token'"),
        (_group(_CHANNELS, targets=["re:.*mlp"]), "expected a config group that targets it"),
        (_group(_CHANNELS, targets=["re:("]), "'(' is no regular expression"),
        (_group(_CHANNELS) | {"sparsity_config": {"format": "sparse-24"}}, "'sparse-24'"),
    ],
)
def test_a_scheme_that_we_lack_is_named(folder, config, message):
    folder.config["quantization_config"] = config
    with refuses(message):
        loaded(folder)


def test_transforms_that_cannot_be_applied_are_named(tmp_path):
    folder, _ = quantized_pair("Qwen3", "ct-w4a16-random-transforms", tmp_path)
    groups = folder.config["quantization_config"]["transform_config"]["config_groups"]
    expected = logits_of(loaded(folder))
    rules = [{"targets": ["re:.*self_attn$"], "location": place} for place in ("q_attn", "k_cache")]
    groups["R3"] = {"type": "hadamard", "head_dim": 64, "apply": rules}
    assert_same_bits(logits_of(loaded(folder)), expected)
    rules.pop()
    with refuses("transform R3 has q_attn or k_cache"):
        loaded(folder)
    rules[0]["location"] = "output"
    with refuses("self_attn has an online transform"):
        loaded(folder)
    del groups["R3"]
    folder.tensors = {key: t for key, t in folder.tensors.items() if ".perm" not in key}
    with refuses("v_input.perm is missing"):
        loaded(folder)


@pytest.mark.parametrize("kept", [0, 5, 3000, -1])
def test_a_truncated_file_is_named(folder, kept):
    file = folder.path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with refuses(f"{file} is truncated or damaged"):
        quantern.from_pretrained(folder.path)


def test_bad_arguments(folder):
    for options, message in [
        ({"scheme": "fp4"}, "scheme is 'fp4', expected one of fp8-block"),
        ({"scheme": "int8"}, "expected none for a checkpoint that is quantized"),
        ({"skip": ["q_proj"]}, "expected a scheme with it"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"device_map": "auto"}, "device_map is given, expected `device`"),
    ]:
        with refuses(message):
            loaded(folder, **options)


def test_remote_code_runs_only_if_asked(folder, tmp_path):
    mark = tmp_path / "ran"
    (folder.path / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.Qwen3MoeConfig):\n    model_type = 'own'\n"
    )
    folder.config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    with refuses("trust_remote_code=True"):
        loaded(folder)
    assert not mark.exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code"))
        assert "Fp8Experts" in kinds_of(loaded(folder, trust_remote_code=True))
    assert mark.exists()


def test_an_unquantized_checkpoint_stays_as_transformers_loads_it(tmp_path):
    original = tiny("Qwen3Moe", torch.float32)
    model = loaded(Folder(tmp_path, original))
    assert not model.is_quantized
    assert not hasattr(model.config, "quantization_config")
    assert_same_bits(logits_of(model), logits_of(original))


@pytest.mark.parametrize("writer", ["fp8-block", "ct-fp8-static", "gptq-act-order"])
def test_merged_layers_keep_their_parts_names_and_reload_in_place(device, tmp_path, writer):
    folders = [quantized_pair("Llama", writer, tmp_path / name)[0] for name in "ab"]
    model, other = (quantern.from_pretrained(folder.path, device=device) for folder in folders)
    assert model.state_dict().keys() == folders[0].tensors.keys()
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    model.load_state_dict(other.state_dict())
    assert_same_bits(logits_of(model), logits_of(other))
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()]
    with refuses(f"{Q}.bias"):
        model.load_state_dict({k: t for k, t in other.state_dict().items() if k != f"{Q}.bias"})


def test_merged_layers_multiply_once_and_keep_no_result(tmp_path):
    model = loaded(quantized_pair("DeepseekV3", "ct-block", tmp_path)[0])
    merged, calls = [module for module in model.modules() if isinstance(module, MergedLinear)], []
    for module in merged:
        module.layer.register_forward_hook(lambda *_: calls.append(None))
    logits_of(model)
    assert len(calls) == len(merged) == 4
    mlp, x = model.model.layers[0].mlp, torch.ones(1, 128).half()
    mlp.gate_proj(x)
    assert not mlp.up_proj(x.zero_()).any()


PEAK = """
import sys, torch, quantern
quantern.from_pretrained(sys.argv[1], device=sys.argv[3])  # Imports and first uses.

def status(name):
    return next(1024 * int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(name))

open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
model = quantern.from_pretrained(sys.argv[2], device=sys.argv[3])
print(torch.cuda.max_memory_allocated() if sys.argv[3] == "cuda" else status("VmHWM") - before)
"""


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16"])
def test_peak_memory_is_the_checkpoint_and_a_layer(device, tmp_path, scheme):
    layers, path = 10, tmp_path / "large"
    model = tiny("Qwen3", hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers)
    quantern.quantize(model, scheme).save_pretrained(path)
    quantern.quantize(tiny("Qwen3"), scheme).save_pretrained(tmp_path / "small")
    command = [sys.executable, "-c", PEAK, tmp_path / "small", path, device]
    peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    assert peak < (path / "model.safetensors").stat().st_size * (1.15 + 1 / layers)

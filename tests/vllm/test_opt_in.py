"""What the plugin takes, and what it leaves to vLLM."""

import gc
import json
import logging
import weakref
from importlib import metadata

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.logger import _print_info_once
from vllm.lora import layers as lora
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

import harness
import reference
from checkpoints import DEEPSEEK, DENSE, QWEN, Checkpoint
from quantern.vllm_plugin import engine, opt_in, schemes
from quantern.vllm_plugin.linear import linear_method
from tensors import refuses

pytestmark = pytest.mark.usefixtures("one_rank")
VLLMS_NAMES = {
    "fp8-block": "fp8",
    "ct-w4a16": "compressed-tensors",
    "awq": "auto_awq",
    "gptq": "auto_gptq",
}


@pytest.fixture
def log(caplog):
    """Our lines. vLLM's logger does not pass them on to pytest, and says a thing only once."""
    _print_info_once.cache_clear()
    opt_in.logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, opt_in.logger.name):
        yield lambda: list(dict.fromkeys(r for r in caplog.records if r.name == opt_in.logger.name))
    opt_in.logger.removeHandler(caplog.handler)


def _build(checkpoint, **options):
    """Without weights, which vLLM's own methods could not prepare on the CPU."""
    config = harness.configure(checkpoint, **options)
    with set_default_torch_dtype(torch.bfloat16), torch.device(harness.DEVICE):
        return config, initialize_model(config)


def _the_line(log):
    (record,) = log()
    return record.getMessage()


@pytest.mark.parametrize("format_name", VLLMS_NAMES)
def test_installing_changes_nothing(tmp_path, log, format_name):
    config = harness.configure(Checkpoint(tmp_path, DENSE, format_name), quantization=None)
    assert config.model_config.quantization == VLLMS_NAMES[format_name]
    assert type(config.quant_config).__module__.startswith("vllm.")
    assert not log()


@pytest.mark.parametrize("format_name", VLLMS_NAMES)
@pytest.mark.parametrize(
    ("platform", "major"), [(PlatformEnum.CUDA, 8), (PlatformEnum.CUDA, 10), (PlatformEnum.ROCM, 9)]
)
def test_other_cards_keep_vllms_kernels(tmp_path, monkeypatch, log, format_name, platform, major):
    class Card(type(current_platform)):
        _enum = platform
        device_type = "cuda"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(major, 0))

    monkeypatch.setattr(opt_in, "current_platform", Card())
    config = harness.configure(Checkpoint(tmp_path, DENSE, format_name))
    assert config.model_config.quantization == VLLMS_NAMES[format_name]
    assert type(config.quant_config).__module__.startswith("vllm.")
    assert "not a Hopper GPU" in _the_line(log)


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0rc1", "1.0"])
def test_an_untested_version_is_refused_only_on_request(tmp_path, monkeypatch, version):
    checkpoint, real = Checkpoint(tmp_path, DENSE, "awq"), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "vllm" else real(name))
    with refuses(f"vLLM's version is {version}, expected 0.26 to 0.36"):
        harness.configure(checkpoint)
    assert harness.configure(checkpoint, quantization=None).model_config.quantization == "auto_awq"


def test_other_checkpoints_are_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, DENSE, "awq", quantization={"quant_method": "torchao"})
    with refuses("the model's quantization is 'torchao', expected an FP8"):
        harness.configure(checkpoint)
    checkpoint.reference.config.save_pretrained(tmp_path)
    with refuses("the model is not quantized, expected an FP8"):
        harness.configure(checkpoint)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, "all-to-all dispatch"),
    ],
)
def test_moe_layers_that_stay(tmp_path, log, options, reason):
    sizes = QWEN | {"moe_intermediate_size": 128}
    _, model = _build(Checkpoint(tmp_path, sizes, "fp8-block"), **options)
    (experts,) = harness.layers_of(model, RoutedExperts).values()
    assert type(experts.quant_method).__name__ == "Fp8MoEMethod"
    assert harness.is_ours(model.model.layers[1].self_attn.o_proj)
    assert f"MoE layers ({reason})" in _the_line(log)


def test_a_layer_that_we_cannot_run_stays(tmp_path, log):
    checkpoint = Checkpoint(
        tmp_path, DENSE | {"intermediate_size": 192}, "awq", 0, {"group_size": 16}
    )
    _, model = _build(checkpoint)
    assert not any(map(harness.is_ours, harness.layers_of(model, linear.LinearBase).values()))
    assert "linears with groups, or shards of groups, of 16" in log()[-1].getMessage()


def test_a_kv_b_proj_that_mla_would_misread_is_not_taken(tmp_path):
    _, model = _build(Checkpoint(tmp_path, DEEPSEEK, "awq"))
    attention = model.model.layers[0].self_attn
    for dtype, static in ((reference.FP8, True), (torch.int8, False)):
        scheme = schemes.eight_bit(dtype, "weight_scale", (1, -1), static_input=static)
        assert linear_method(scheme, attention.o_proj)
        with pytest.raises(schemes.Unsupported, match="kv_b_proj"):
            linear_method(scheme, attention.kv_b_proj)


def test_mla_stays_with_too_many_speculative_tokens(tmp_path, log):
    draft = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_max": 2}
    _, model = _build(Checkpoint(tmp_path, DEEPSEEK, "awq"), speculative_config=draft)
    for layer in harness.layers_of(model, MLAAttention).values():
        assert not type(layer.impl).__module__.startswith("quantern.")
    assert "MLA (this speculative decoding)" in _the_line(log)


def test_all_reduce_fusion_stays_on(tmp_path, log):
    """test_compile.py shows that our pass leaves what an earlier one has taken."""
    passes = {"pass_config": {"fuse_allreduce_rms": True}}
    checkpoint = Checkpoint(tmp_path, DENSE, "fp8-block")
    config = harness.configure(checkpoint, enforce_eager=False, compilation_config=passes)
    engine.configure(config)
    assert config.compilation_config.pass_config.fuse_allreduce_rms
    assert "all-reduce fusion" in _the_line(log)


def test_a_vision_language_model(tmp_path):
    """Its sizes are under text_config."""
    checkpoint = Checkpoint(tmp_path, DENSE, "fp8-block")
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    described = {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "dtype": "bfloat16",
        "text_config": DENSE | {"model_type": "qwen3_vl_text", "rope_parameters": rope},
        "vision_config": {"depth": 1, "out_hidden_size": 256, "deepstack_visual_indexes": []},
        "quantization_config": checkpoint.format.config,
    }
    (tmp_path / "config.json").write_text(json.dumps(described))
    renamed = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in checkpoint.tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    _, model = harness.load(checkpoint, language_model_only=True)
    harness.check_layers(checkpoint, model.language_model)


def test_skipped_layers_stay_unquantized(tmp_path):
    skipped = {"ignored_layers": ["model.layers.0.self_attn.o_proj"]}
    _, model = _build(Checkpoint(tmp_path, DENSE, "fp8-block", 0, skipped))
    first, second = (layer.self_attn.o_proj for layer in model.model.layers)
    assert isinstance(first.quant_method, linear.UnquantizedLinearMethod)
    assert harness.is_ours(second)


def test_kv_cache_scales_reach_vllms_attention(tmp_path, log):
    scales = {
        f"model.layers.{layer}.self_attn.{name}_proj.{name}_scale": torch.tensor(value)
        for layer in range(2)
        for name, value in (("k", 0.25), ("v", 0.5))
    }
    checkpoint = Checkpoint(tmp_path, DENSE, "fp8-static", extra_tensors=scales)
    _, model = harness.load(checkpoint, kv_cache_dtype="fp8")
    layers = harness.layers_of(model, Attention).values()
    assert [(float(layer._k_scale), float(layer._v_scale)) for layer in layers] == [(0.25, 0.5)] * 2
    assert "loading KV-cache scales" in _the_line(log)


@pytest.mark.parametrize("format_name", ["fp8-block", "awq"])
@torch.inference_mode()
def test_lora_adds_to_our_linear(tmp_path, log, format_name):
    checkpoint = Checkpoint(tmp_path, DENSE, format_name)
    config, model = harness.load(checkpoint, enable_lora=True, max_lora_rank=8)
    base = model.model.layers[0].self_attn.o_proj
    with set_current_vllm_config(config):
        layer = lora.RowParallelLinearWithLoRA(base)
        layer.create_lora_weights(1, config.lora_config)
        punica = get_punica_wrapper(8, 8, harness.DEVICE, lora_config=config.lora_config)
    layer.set_mapping(punica)
    x, a, b = (torch.randn(3, 8, 256, device=harness.DEVICE) / 4).bfloat16()
    layer.set_lora(0, a, b.T)
    punica.update_metadata(lora.LoRAMapping([1] * 8, [1] * 8), [1], 1, 256)

    assert harness.is_ours(base)
    weight = checkpoint.reference.layers[0].self_attn.o_proj.weight
    adapted = (x.double() @ a.double().T @ b.double()).cpu()
    expected = checkpoint.format.rounded(x.cpu(), 0) @ weight.T + adapted
    assert reference.assert_near(layer(x)[0].cpu(), expected, 0.02) < 0.005
    assert "LoRA adapters" in _the_line(log)


def test_a_dropped_model_is_freed(tmp_path):
    config, model = harness.load(Checkpoint(tmp_path, QWEN, "fp8-block"))
    layer = weakref.ref(model.model.layers[0].mlp.gate_up_proj)  # It has a loader of ours.
    del config, model
    gc.collect()
    assert layer() is None

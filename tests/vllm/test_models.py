"""vLLM's own models, loaders and parallelism, with our methods."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.model_loader import reload

import harness
import quantern
from checkpoints import DEEPSEEK, DENSE, FORMATS, QWEN, Checkpoint
from tensors import assert_same_bits, refuses

pytestmark = pytest.mark.usefixtures("one_rank")
MAIN_FORMATS = ["fp8-block", "ct-fp8-dynamic", "awq", "ct-w4a16"]


def _check(checkpoint, **options):
    config, model = harness.load(checkpoint, **options)
    harness.check_layers(checkpoint, model)
    if harness.DEVICE == "cpu" or config.model_config.use_mla:  # test_engine.py has the rest.
        harness.check_model(checkpoint, config, model)
    return config, model


@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format(tmp_path, format_name):
    _check(Checkpoint(tmp_path, QWEN, format_name))


@pytest.mark.parametrize("format_name", MAIN_FORMATS)
def test_mla_with_a_quantized_kv_b_proj_and_shared_experts(tmp_path, format_name):
    _, model = _check(Checkpoint(tmp_path, DEEPSEEK, format_name))
    impls = {type(layer.impl).__name__ for layer in harness.layers_of(model, MLAAttention).values()}
    assert impls == {"QuanternMlaImpl"}
    assert harness.is_ours(model.model.layers[1].mlp.shared_experts.down_proj)


def test_mla_with_speculative_tokens(tmp_path):
    checkpoint = Checkpoint(tmp_path, DEEPSEEK, "awq")
    draft = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    harness.check_model(checkpoint, *harness.load(checkpoint, speculative_config=draft), step=4)


def test_an_fp8_cache_with_a_scale(tmp_path):
    checkpoint = Checkpoint(tmp_path, DEEPSEEK, "ct-w4a16")
    config, model = harness.load(checkpoint, kv_cache_dtype="fp8")
    layers = harness.layers_of(model, MLAAttention).values()
    for layer in layers:  # vLLM's DeepSeek model does not find such scales in a checkpoint.
        layer._k_scale_float = float(layer._k_scale.fill_(0.03))
    harness.check_model(checkpoint, config, model)
    for layer in layers:
        latents = layer.kv_cache.view(torch.float8_e4m3fn)[..., :512].float()
        # The norm before the cache gives them a root mean square near 1.
        assert float(latents.square().nanmean().sqrt()) == pytest.approx(1 / 0.03, rel=0.1)


def test_batch_invariance(tmp_path, monkeypatch, request):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    request.addfinalizer(lambda: quantern.set_batch_invariant(False))
    _, model = _check(Checkpoint(tmp_path, DEEPSEEK, "fp8-block"))
    assert quantern.is_batch_invariant()
    layer = model.model.layers[0].self_attn.o_proj
    x = torch.randn(300, 512, dtype=torch.bfloat16, device=harness.DEVICE)
    assert_same_bits(layer(x[:1])[0], layer(x)[0][:1])


def _load_as_one_weight(checkpoint, model):
    """Gate and up of the first layer, as Phi-3 stores them."""
    layer = model.model.layers[0].mlp.gate_up_proj
    for name in ("weight", "weight_scale_inv"):
        parts = (f"model.layers.0.mlp.{part}_proj.{name}" for part in ("gate", "up"))
        held = getattr(layer, name)
        held.data.zero_()
        held.weight_loader(held, torch.cat([checkpoint.tensors[part] for part in parts]))
    layer.quant_method.process_weights_after_loading(layer)


def _check_one_weight(folder, **options):
    checkpoint = Checkpoint(folder, DENSE, "fp8-block")
    _, model = harness.load(checkpoint, **options)
    _load_as_one_weight(checkpoint, model)
    harness.check_layers(checkpoint, model)


def test_projections_stored_as_one_weight(tmp_path):
    _check_one_weight(tmp_path)
    ragged = Checkpoint(tmp_path, QWEN, "fp8-block")
    with refuses("parts of [320, 320] channels, expected multiples of 128"):
        _load_as_one_weight(ragged, harness.load(ragged)[1])


def _reload(config, model, checkpoint):
    if hasattr(reload, "start_reload"):
        reload.start_reload(model)
        model.load_weights(checkpoint.tensors.items())
        reload.finish_reload(model, config.model_config, torch.device(harness.DEVICE))
    else:
        reload.initialize_layerwise_reload(model)
        model.load_weights(checkpoint.tensors.items())
        reload.finalize_layerwise_reload(model, config.model_config)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize(
    "format_name", [*MAIN_FORMATS, "fp8-static", "ct-int8-shifted", "ct-fp8-w8a16", "gptq"]
)
def test_reloading_keeps_the_addresses(tmp_path, monkeypatch, mode, format_name):
    if mode == "direct" and not hasattr(reload, "start_reload"):
        pytest.skip("this vLLM reloads only layer by layer")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    config, model = harness.load(Checkpoint(tmp_path, QWEN, format_name))
    addresses = {name: tensor.data_ptr() for name, tensor in model.named_parameters()}
    for seed in (1, 2):
        checkpoint = Checkpoint(tmp_path / str(seed), QWEN, format_name, seed)
        with set_current_vllm_config(config), torch.no_grad():
            _reload(config, model, checkpoint)
        harness.check_layers(checkpoint, model)
        assert {name: tensor.data_ptr() for name, tensor in model.named_parameters()} == addresses


def _run_rank(rank, folder):
    torch.set_num_threads(1)
    folder /= str(rank)
    with harness.ranks(rank, 2, folder.parent / "store"):
        for name in FORMATS:
            _check(Checkpoint(folder / name, QWEN, name), tensor_parallel_size=2)
        _check_one_weight(folder / "one", tensor_parallel_size=2)
        for name in MAIN_FORMATS:
            for sizes, whole_experts in ((QWEN, True), (DEEPSEEK, False)):
                checkpoint = Checkpoint(folder / f"{name}-{whole_experts}", sizes, name)
                _check(checkpoint, tensor_parallel_size=2, enable_expert_parallel=whole_experts)


@harness.on_the_cpu
def test_tensor_and_expert_parallelism_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(_run_rank, (tmp_path,), nprocs=2)

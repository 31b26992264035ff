"""Builds vLLM's models from checkpoints, as its workers do, and compares them with float64."""

import contextlib
import gc
import importlib
from types import SimpleNamespace

import pytest
import torch
from vllm import distributed, ir
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import reference
from checkpoints import FP8_ERROR
from expert_cases import Case, random_input
from tensors import activations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="needs the test platform")
_PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_PAGE = 16

# Given by name, a model would be inspected in another process, which takes as long as the tests.
for _module, _name in (
    ("qwen3", "Qwen3ForCausalLM"),
    ("qwen3_moe", "Qwen3MoeForCausalLM"),
    ("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    ("deepseek_v2", "DeepseekV2ForCausalLM"),
):
    _models = importlib.import_module(f"vllm.model_executor.models.{_module}")
    ModelRegistry.register_model(_name, getattr(_models, _name))
gc.freeze()  # vLLM collects garbage on each load, which would scan all of its modules.


@contextlib.contextmanager
def ranks(rank, count, store):
    with set_current_vllm_config(VllmConfig(parallel_config=ParallelConfig())):
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        distributed.init_distributed_environment(count, rank, f"file://{store}", rank, backend)
        distributed.initialize_model_parallel(count)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def configure(checkpoint, **options):
    defaults = {
        "quantization": "quantern",
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_seqs": 8,
        "block_size": _PAGE,
        "enforce_eager": True,
        "use_tqdm_on_load": False,
    }
    return EngineArgs(checkpoint.folder, **defaults | options).create_engine_config()


def load(checkpoint, **options):
    config = configure(checkpoint, **options)
    config.kernel_config.ir_op_priority.set_default()
    torch_wrap = config.compilation_config.ir_enable_torch_wrap
    ir.set_default_torch_wrap(torch_wrap)
    with set_current_vllm_config(config):
        return config, get_model(vllm_config=config)


def layers_of(model, kind):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kind)}


def is_ours(layer):
    return type(layer.quant_method).__module__.startswith("quantern.")


def _check_linear(checkpoint, name, layer):
    parent, _, own_name = name.removeprefix("model.").rpartition(".")
    parts = [
        checkpoint.reference.get_submodule(f"{parent}.{part}")
        for part in _PARTS.get(own_name, [own_name])
    ]
    weights, biases, offset = [], [], 0
    for part, channels in zip(parts, layer.output_partition_sizes, strict=True):
        shards = len(part.weight) // channels  # Fewer than ranks where those share a head.
        rows = slice(start := layer.tp_rank * shards // layer.tp_size * channels, start + channels)
        weights.append(part.weight[rows])
        biases.append(None if layer.bias is None else part.bias[rows])
    weight = torch.cat(weights)
    if isinstance(layer, linear.RowParallelLinear):
        weight = weight.chunk(layer.tp_size, 1)[layer.tp_rank]
        offset = layer.tp_rank * weight.shape[1] % 128
    x = activations(5, weight.shape[1], device="cpu") / 4
    out = layer.quant_method.apply(layer, x.to(DEVICE), layer.bias).cpu()
    bias = None if layer.bias is None else torch.cat(biases)
    share = 2**-10 if checkpoint.format.code else 2**-8
    rounded = checkpoint.format.rounded(x, offset)
    assert reference.assert_near_product(out, rounded, weight, bias, share) < 0.003, name


def _check_experts(checkpoint, layer):
    whole = checkpoint.reference.get_submodule(layer.layer_name.removeprefix("model."))
    moe, format_ = layer.moe_config, checkpoint.format
    halves = [half.chunk(moe.tp_size, 1)[moe.tp_rank] for half in whole.gate_up_proj.chunk(2, 1)]
    down = whole.down_proj.chunk(moe.tp_size, 2)[moe.tp_rank]
    experts = torch.arange(len(down))
    is_own = experts * moe.ep_size // len(experts) == moe.ep_rank
    described = SimpleNamespace(
        experts=len(experts),
        shared_experts=0,
        expert_map=experts.where(is_own, -1),
        intermediate_offset=moe.tp_rank * down.shape[2] % 128 if format_.group else 0,
        power_of_two_scales=format_.power_of_two_scales,
    )
    x, ids, weights = random_input(9, 2, len(experts), "cpu", down.shape[1])
    out = layer.forward_modular(x.to(DEVICE), weights.to(DEVICE), ids.to(DEVICE))
    case = Case(described, torch.cat(halves, 1), down, format_.group if format_.code else 0)
    case.check(out.cpu(), x, ids, weights)


@torch.inference_mode()
def check_layers(checkpoint, model):
    """Each quantized layer is ours, and gives the values of this rank's shard."""
    linears = {n: v for n, v in layers_of(model, linear.LinearBase).items() if "_proj" in n}
    experts = layers_of(model, RoutedExperts).values()
    assert linears
    assert all(map(is_ours, [*linears.values(), *experts]))
    for name, layer in linears.items():
        _check_linear(checkpoint, name, layer)
    for layer in experts:
        _check_experts(checkpoint, layer)


def _decode(config, model, ids, step):
    """Feeds sequences `ids` to a model with MLA, `step` tokens at a time."""
    batch, length = ids.shape
    layers = {layer.layer_name: layer for layer in layers_of(model, MLAAttention).values()}
    table = 1 + torch.randperm(batch * 8, dtype=torch.int32, device=DEVICE).view(batch, 8)
    dtype = torch.uint8 if config.cache_config.cache_dtype == "fp8" else torch.bfloat16
    spec = MLAAttentionSpec(block_size=_PAGE, num_kv_heads=1, head_size=576, dtype=dtype)
    for layer in layers.values():
        layer.kv_cache = torch.empty(table.numel() + 1, _PAGE, 576, dtype=dtype, device=DEVICE)
        layer.kv_cache.view(torch.uint8).fill_(0xFF)
    builder_type = layer.attn_backend.get_builder_cls()
    builder = builder_type(spec, list(layers), config, torch.device(DEVICE))
    starts, outputs = step * torch.arange(batch + 1, dtype=torch.int32), []
    for positions in torch.arange(length, device=DEVICE).split(step):
        slots = (table[:, positions // _PAGE] * _PAGE + positions % _PAGE).flatten()
        lengths = (positions[-1] + 1).int().repeat(batch)
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            num_reqs=batch,
            num_actual_tokens=batch * step,
            max_query_len=step,
            max_seq_len=int(lengths[0]),
            block_table_tensor=table,
            slot_mapping=slots,
        )
        metadata = dict.fromkeys(layers, builder.build(0, common))
        with set_forward_context(metadata, config, slot_mapping=dict.fromkeys(layers, slots)):
            out = model(ids[:, positions].flatten(), positions.repeat(batch))
        outputs.append(out.view(batch, step, -1))
    return torch.cat(outputs, 1)


@torch.inference_mode()
def hidden_states(config, model, ids, step=1):
    with set_current_vllm_config(config):
        if config.model_config.use_mla:
            return _decode(config, model, ids.to(DEVICE), step).cpu()
        with set_forward_context(None, config):
            return torch.stack([model(row, torch.arange(len(row))) for row in ids])


def check_model(checkpoint, config, model, step=1):
    ids = torch.randint(256, (2, 20), generator=torch.Generator().manual_seed(0))
    out = hidden_states(config, model, ids, step)
    expected = checkpoint.reference(ids).last_hidden_state
    error = float((out - expected).norm() / expected.norm())
    is_fp8 = config.cache_config.cache_dtype == "fp8"
    assert error < (FP8_ERROR if is_fp8 else checkpoint.format.model_error), error

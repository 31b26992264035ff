"""Selects our pass and our MLA backend in a worker's config, and logs what stays vLLM's."""

from importlib import metadata
from typing import Any

from vllm import envs
from vllm.config import CompilationMode
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import quantern
from quantern._outputs import ACTIVATION_DTYPES, LATENT_WIDTH, ROPE_WIDTH
from quantern.vllm_plugin.fusion import QuanternPass
from quantern.vllm_plugin.opt_in import logger

MLA_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
MLA_PAGE_SIZES = [16, 32, 64, 128]
_MLA_BACKEND = "quantern.vllm_plugin.attention.QuanternMlaBackend"
_MLA_KIND = "mla_attention"
_VERSION = metadata.version("quantern")
_MOST_HEADS, _MOST_QUERY_TOKENS = 128, 8
# Other drafts may attend in both directions.
_CAUSAL_DRAFTS = ("mtp", "ngram", "ngram_gpu", "suffix")


def _first(obstacles: dict[str, Any]) -> str | None:
    return next((name for name, applies in obstacles.items() if applies), None)


def moe_obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    return _first(
        {
            "LoRA": config.lora_config,
            "all-to-all dispatch": parallel.data_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "expert load balancing": parallel.enable_eplb,
            "--moe-backend": config.kernel_config.moe_backend != "auto",
        }
    )


def _mla_obstacle(config: Any) -> str | None:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    text, draft = model.hf_text_config, config.speculative_config
    attention, custom = config.attention_config, AttentionBackendEnum.CUSTOM
    chosen = attention.backend_per_kind.get(_MLA_KIND, attention.backend)
    widths = getattr(text, "kv_lora_rank", None), getattr(text, "qk_rope_head_dim", None)
    return _first(
        {
            "--attention-backend": chosen not in (None, custom)
            or (custom.is_overridden() and custom.get_path() != _MLA_BACKEND),
            "sparse attention": hasattr(text, "index_topk"),
            "the model's sizes": widths != (LATENT_WIDTH, ROPE_WIDTH)
            or model.get_num_attention_heads(parallel) > _MOST_HEADS,
            "the dtype": model.dtype not in ACTIVATION_DTYPES,
            "--kv-cache-dtype": cache.cache_dtype not in MLA_CACHE_DTYPES,
            "--block-size": cache.block_size % MLA_PAGE_SIZES[0],
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "this speculative decoding": draft
            and (
                draft.method not in _CAUSAL_DRAFTS
                or draft.parallel_drafting
                or draft.num_speculative_tokens >= _MOST_QUERY_TOKENS
            ),
        }
    )


def _left_to_vllm(config: Any) -> list[str]:
    model, compilation = config.model_config, config.compilation_config
    left = ["unquantized layers", "embeddings"]
    if model.is_moe:
        obstacle = moe_obstacle(config)
        left.append(f"MoE layers ({obstacle})" if obstacle else "routing")
    if model.use_mla and (obstacle := _mla_obstacle(config)):
        left.append(f"MLA ({obstacle})")
    else:
        left.append("attention prefill" if model.use_mla else "attention")
    compiles = compilation.mode != CompilationMode.NONE and compilation.backend == "inductor"
    optional = {
        "loading KV-cache scales": config.cache_config.cache_dtype.startswith("fp8"),
        "LoRA adapters": config.lora_config,
        "norms and activations (not compiled)": not compiles,
        "all-reduce fusion": compiles and compilation.pass_config.fuse_allreduce_rms,
    }
    return left + [name for name, applies in optional.items() if applies]


def configure(config: Any) -> None:
    """It may be repeated. vLLM reads these settings after a model's first linear is made."""
    if envs.VLLM_BATCH_INVARIANT:
        quantern.set_batch_invariant(True)

    settings, slot = config.compilation_config.inductor_compile_config, current_platform.pass_key
    if not isinstance(settings.get(slot), QuanternPass):
        settings[slot] = QuanternPass(settings.get(slot))

    if config.model_config.use_mla and not _mla_obstacle(config):
        register_backend(AttentionBackendEnum.CUSTOM, _MLA_BACKEND)
        config.attention_config.backend_per_kind[_MLA_KIND] = AttentionBackendEnum.CUSTOM
    logger.info_once("Quantern %s leaves to vLLM: %s.", _VERSION, ", ".join(_left_to_vllm(config)))

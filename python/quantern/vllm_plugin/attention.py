"""An attention backend for MLA, with our decode and cache write. Prefill remains vLLM's."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import AttentionCGSupport

import quantern
from quantern._outputs import ACTIVATION_DTYPES, LATENT_WIDTH, ROPE_WIDTH
from quantern.compat.vllm import concat_and_cache_mla
from quantern.vllm_plugin.engine import MLA_CACHE_DTYPES, MLA_PAGE_SIZES
from quantern.weight_only.packed import FP8


class QuanternMlaMetadataBuilder(mla_attention.MLACommonMetadataBuilder):
    """The kernel needs no plan, so a graph serves any lengths."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla_attention.QueryLenSupport.UNIFORM


class QuanternMlaImpl(mla_attention.MLACommonImpl):
    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments[name]:
                raise ValueError(f"{name} is {arguments[name]}, expected None for Quantern's MLA")
        super().__init__(**arguments)
        self.supports_quant_query_input = False  # Queries keep their precision.

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # There is none yet while vLLM measures its memory.
            entries = kv_c_normed, k_pe.flatten(1)
            slots = slot_mapping.ravel()
            concat_and_cache_mla(*entries, kv_cache, slots, kv_cache_dtype, k_scale, skip_scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, Tensor]:
        decode, sequences = attn_metadata.decode, (attn_metadata.num_decodes, -1)
        q_nope, q_pe = (
            q.split_with_sizes([LATENT_WIDTH, ROPE_WIDTH], -1) if isinstance(q, Tensor) else q
        )
        out, lse = quantern.mla_decode(
            (q_nope.unflatten(0, sequences), q_pe.unflatten(0, sequences)),
            kv_c_and_k_pe_cache,
            decode.block_table,
            decode.seq_lens,
            self.scale,
            cache_scale=layer._k_scale if kv_c_and_k_pe_cache.dtype == FP8 else None,
        )
        return out.flatten(0, 1), lse.flatten(0, 1)


class QuanternMlaBackend(mla_attention.MLACommonBackend):
    supported_dtypes: ClassVar = list(ACTIVATION_DTYPES)
    supported_kv_cache_dtypes: ClassVar = MLA_CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks a backend's name up in its registry.

    @staticmethod
    def get_impl_cls() -> type[QuanternMlaImpl]:
        return QuanternMlaImpl

    @staticmethod
    def get_builder_cls() -> type[QuanternMlaMetadataBuilder]:
        return QuanternMlaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return list(MLA_PAGE_SIZES)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_WIDTH + ROPE_WIDTH]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

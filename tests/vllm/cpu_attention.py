"""Attention for the test platform: one whole sequence, with no cache."""

import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend


class Impl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *arguments, **options):
        self.scale = scale

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **options):
        heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
        attended = F.scaled_dot_product_attention(
            *heads_first, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return output.copy_(attended.transpose(0, 1))


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CPU_ATTN")
    get_impl_cls = staticmethod(lambda: Impl)


class NoMlaPrefill(MLAPrefillBackend):
    """The tests feed MLA its prompts as decode steps."""

    get_name = staticmethod(lambda: "FLASH_ATTN")
    run_prefill_new_tokens = run_prefill_context_chunk = None

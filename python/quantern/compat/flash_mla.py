"""FlashMLA's dense decode."""

from typing import Any

from torch import Tensor

import quantern
from quantern._outputs import LATENT_WIDTH, ROPE_WIDTH

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]

_WIDTHS = [LATENT_WIDTH, ROPE_WIDTH]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """There is no plan to make: the kernel divides the work by the lengths that it finds."""
    return None, None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output [B, S, H, 512] and the LSE [B, H, S]."""
    if is_fp8_kvcache or indices is not None:
        name = "is_fp8_kvcache" if is_fp8_kvcache else "indices"
        raise ValueError(f"{name} is set, expected dense decode over a 16-bit cache")
    if head_dim_v != LATENT_WIDTH:
        raise ValueError(f"head_dim_v is {head_dim_v}, expected {LATENT_WIDTH}")
    if q.shape[3:] != (LATENT_WIDTH + ROPE_WIDTH,):
        raise ValueError(f"q has shape {list(q.shape)}, expected [B, S, H, 576]")
    if softmax_scale is None:
        softmax_scale = (LATENT_WIDTH + ROPE_WIDTH) ** -0.5
    q_nope, q_pe = q.split_with_sizes(_WIDTHS, 3)
    out, lse = quantern.mla_decode(
        (q_nope, q_pe), k_cache.squeeze(2), block_table, cache_seqlens, softmax_scale, causal=causal
    )
    return out, lse.mT

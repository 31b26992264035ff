"""Multi-head latent attention over a paged cache. docs/mla.md has the contracts."""

from torch import Tensor

from quantern import _flags, _library
from quantern._calls import gemm_flags
from quantern._gradients import call
from quantern._outputs import LATENT_WIDTH, ROPE_WIDTH
from quantern.options import Overlap

# Naming the overload saves its look-up in every eager call.
_decode = _library.ops.mla_decode.default
_write = _library.ops.write_mla_cache.default


def mla_decode(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    softmax_scale: float,
    *,
    cache_scale: Tensor | None = None,
    causal: bool = True,
    out: tuple[Tensor, Tensor] | None = None,
    overlap: Overlap = Overlap.NONE,
) -> tuple[Tensor, Tensor]:
    """Attend to each sequence's cached tokens. Return the output [..., 512] and the FP32 LSE [...].

    `q` is [B, H, 576] or [B, S, H, 576], or the pair (q_nope, q_pe). `cache` is [pages, page size,
    576], with a `cache_scale` if it is FP8. `lengths` count the S new tokens too.
    """
    if isinstance(q, Tensor):
        if q.shape[-1:] != (LATENT_WIDTH + ROPE_WIDTH,):
            raise ValueError(f"q has shape {list(q.shape)}, expected [..., 576] or a pair")
        q_nope, q_pe = q.split_with_sizes((LATENT_WIDTH, ROPE_WIDTH), -1)
    else:
        q_nope, q_pe = q
    flags = gemm_flags(overlap) + (_flags.CAUSAL if causal else 0)
    arguments = (q_nope, q_pe, cache, cache_scale, page_table, lengths, softmax_scale, flags)
    if out is None:
        results: tuple[Tensor, Tensor] = call(_decode, *arguments)
        return results
    if isinstance(out, Tensor):
        raise ValueError("out is one tensor, expected a pair: the output and the LSE")
    call(_library.ops.mla_decode_out.default, *out, *arguments)
    return out


def write_mla_cache(
    cache: Tensor,
    latent: Tensor,
    rope: Tensor,
    slots: Tensor,
    *,
    cache_scale: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> None:
    """Store `latent` [M, 512] and `rope` [M, 64] at `slots`: page * page size + row.

    A slot outside the cache, such as -1, is skipped.
    """
    call(_write, cache, cache_scale, latent, rope, slots, _flags.of_overlap(overlap))

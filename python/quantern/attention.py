"""A decoder's attention for one new token. docs/attention.md has the contract."""

from torch import Tensor

from quantern import _library
from quantern._calls import gemm_flags
from quantern._gradients import call
from quantern.options import Overlap

HEAD_WIDTHS = (64, 128)

# Naming the overload saves its look-up in every eager call.
_step = _library.ops.attention_step.default


def attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    softmax_scale: float,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Normalize and rotate `q` [B, H, D] and `k` [B, G, D], cache `k` and `v`, and attend.

    `keys` and `values` are [B, G, L, D]. They hold `lengths` tokens, and get the new one next.
    """
    out = q.new_empty(q.shape) if out is None else out
    new_token = (q, k, v, cos, sin, q_norm, k_norm)
    call(_step, out, keys, values, *new_token, lengths, eps, softmax_scale, gemm_flags(overlap))
    return out

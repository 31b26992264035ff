"""Settings that the ops share."""

import enum

from quantern import _flags

_batch_invariant = False


class Overlap(enum.IntEnum):
    """Promises about a call's neighbours on its CUDA stream, which let it overlap them.

    They are for engines that know every kernel on their stream. A broken promise is a data race.
    """

    NONE = 0
    """Safe beside any kernel."""
    EARLY_WEIGHTS = _flags.EARLY_WEIGHTS
    """No kernel that may still be running writes a GEMM's or a norm's weights, or their scales.

    For attention, those are also the page table, the lengths and all but the new cached tokens."""
    EARLY_SUCCESSOR = _flags.EARLY_SUCCESSOR
    """The next kernel on the stream is Quantern's."""
    CHAINED = EARLY_WEIGHTS | EARLY_SUCCESSOR
    """Both."""


def set_batch_invariant(enabled: bool) -> None:
    """Make a token's bits independent of the rest of its batch, in all threads, at some speed.

    A captured CUDA graph keeps the mode that it was captured in.
    """
    global _batch_invariant
    _batch_invariant = bool(enabled)


def is_batch_invariant() -> bool:
    return _batch_invariant

"""Times an op whose weights come from memory, not from a cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantern._library import ceil_div

_ROTATED_BYTES = 256 << 20
_REPEATS = 9
# Lets the clocks recover from the power that the work before drew.
_REST_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    """One way to compute a case: `run(*weights)`."""

    run: Callable[..., Tensor]
    weights: Sequence[Tensor]


def microseconds(contender: Contender, tokens: int) -> float:
    if contender.weights[0].is_cuda:
        return _on_gpu(contender, tokens)
    return statistics.median(_once_on_cpu(contender) for _ in range(3))


def _once_on_cpu(contender: Contender) -> float:
    start = time.perf_counter()
    contender.run(*contender.weights)
    return (time.perf_counter() - start) * 1e6


def _copies_and_calls(weight_bytes: int, tokens: int) -> tuple[int, int]:
    # A kernel that quantizes prefetches 4 MB at normal priority and streams the rest evict-first.
    # With few copies those lines would still be in L2 when their turn comes again.
    least_copies = 32 if tokens < 16 else 2
    copies = min(max(ceil_div(_ROTATED_BYTES, weight_bytes), least_copies), 128)
    if tokens >= 1024:  # A short burst, which the power limit does not slow.
        return min(copies, 6), min(max(copies, 4), 6)
    return copies, copies * ceil_div(24, copies)


def _on_gpu(contender: Contender, tokens: int) -> float:
    copies, calls = _copies_and_calls(contender.weights[0].nbytes, tokens)
    # Libraries set themselves up on first use, which cannot be captured.
    contender.run(*contender.weights)
    torch.cuda.synchronize()
    rotation = [[weight.clone() for weight in contender.weights] for _ in range(copies)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            contender.run(*rotation[call % copies])

    time.sleep(_REST_SECONDS)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    milliseconds = []
    for _ in range(_REPEATS):
        graph.replay()  # Untimed: the next one is queued by the time this one ends.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return float(statistics.median(milliseconds)) * 1e3 / calls

"""Times an op whose operands come from memory, not from a cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantern._outputs import ceil_div

ROTATED_BYTES = 256 << 20
_CAPTURES = 2
_REPEATS = 9
_HOST_CALLS = 50
# Lets the clocks recover from the power that the work before drew.
_REST_SECONDS = 0.1
# With fewer, no case comes near the power limit.
_LEAST_TOKENS_TO_REST = 256


@dataclass(frozen=True)
class Contender:
    """One way to compute a case: `run(*operands)`, on copies of them in turn."""

    run: Callable[..., Any]
    operands: Sequence[Tensor]
    # The operands are activations rather than weights, and outputs rotate too.
    is_row_op: bool = False
    # How often one run does the case, with weights of its own each time.
    repeats: int = 1


def microseconds(contender: Contender, tokens: int) -> float:
    if contender.operands[0].is_cuda:
        return _on_gpu(contender, tokens)
    return statistics.median(_once_on_cpu(contender) for _ in range(3))


def host_microseconds(call: Callable[[], object]) -> float:
    """Without waiting for the GPU, whose queue so few calls cannot fill."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    return (time.perf_counter() - start) / _HOST_CALLS * 1e6


def _once_on_cpu(contender: Contender) -> float:
    start = time.perf_counter()
    contender.run(*contender.operands)
    return (time.perf_counter() - start) * 1e6


def _copies_and_calls(contender: Contender, tokens: int) -> tuple[int, int]:
    operand_bytes = contender.operands[0].nbytes
    if contender.repeats > 1:
        return 1, ceil_div(8, contender.repeats)
    if contender.is_row_op:
        return (8, 8) if 8 * operand_bytes >= ROTATED_BYTES else (32, 32)
    # A kernel that quantizes prefetches 4 MB at normal priority and streams the rest evict-first.
    # With few copies those lines would still be in L2 when their turn comes again.
    least_copies = 32 if tokens < 16 else 2
    copies = min(max(ceil_div(ROTATED_BYTES, operand_bytes), least_copies), 128)
    if tokens >= 1024:  # A short burst, which the power limit does not slow.
        return min(copies, 6), min(max(copies, 4), 6)
    return copies, copies * ceil_div(24, copies)


def _on_gpu(contender: Contender, tokens: int) -> float:
    copies, calls = _copies_and_calls(contender, tokens)
    rotation = [[operand.clone() for operand in contender.operands] for _ in range(copies)]
    rest = _REST_SECONDS if tokens >= _LEAST_TOKENS_TO_REST else 0
    # Now and then the driver takes some 0.2 µs longer over every launch of a graph.
    return min(_time_a_graph(contender, rotation, calls, rest) for _ in range(_CAPTURES))


def _time_a_graph(
    contender: Contender, rotation: list[list[Tensor]], calls: int, rest: float
) -> float:
    torch.cuda.synchronize()  # A chained call takes its weights as final.
    # Libraries set themselves up on first use, which cannot be captured.
    contender.run(*rotation[-1])
    outputs = []
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            outputs.append(contender.run(*rotation[call % len(rotation)]))
            if not contender.is_row_op:
                outputs.clear()  # The next call reuses the memory.

    time.sleep(rest)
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

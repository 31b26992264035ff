import time
from typing import Any

from torch import Tensor


class Stopwatch:
    """A streamer that times `generate`, and hands the tokens on to another."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self._times: list[float] = []  # The first is the prompt's.

    def put(self, tokens: Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._streamer:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer:
            self._streamer.end()

    @property
    def tokens(self) -> int:
        return len(self._times) - 1

    def seconds_to(self, token: int) -> float:
        return self._times[token] - self._times[0]

    def rate_after(self, token: int) -> float:
        """Steps per second."""
        return (self.tokens - token) / (self._times[-1] - self._times[token])

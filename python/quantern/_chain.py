"""Runs of ops as one call of torch.ops.quantern.chain. bindings/torch/chain.cpp has the format."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantern._gradients import call
from quantern._library import ops

ROW_OP = ops.row_op.default
GEMM = ops.block_fp8_gemm.default
LINEAR = ops.block_fp8_linear.default
WEIGHT_ONLY = ops.weight_only_linear.default
SCALED_GEMM = ops.scaled_gemm.default
SCALED_LINEAR = ops.scaled_linear.default
UNQUANTIZED = ops.linear.default
CHAIN = ops.chain.default
# In the order of their numbers.
STEP_OPS = (ROW_OP, GEMM, LINEAR, WEIGHT_ONLY, SCALED_GEMM, SCALED_LINEAR, UNQUANTIZED)

_TYPES = {op: [str(argument.type) for argument in op._schema.arguments] for op in STEP_OPS}
_INPUT = "input"


class Result(NamedTuple):
    """A tensor that a step returns, or some of its columns."""

    number: int
    first: int = 0
    width: int = -1


_Step = tuple[Any, tuple[Any, ...], int]


class Chain:
    """Collects steps. Any argument that is neither a Result, a number nor None is an input."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self._steps: list[_Step] = []
        self._results = 0

    def add(self, op: Any, results: int, *arguments: Any) -> list[Result]:
        plain = []
        for argument in arguments:
            if argument is not None and not isinstance(argument, (int, float, Result)):
                self.inputs.append(argument)
                argument = _INPUT
            plain.append(argument)
        self._steps.append((op, tuple(plain), results))
        self._results += results
        return [Result(number) for number in range(self._results - results, self._results)]

    def program(self, kept: Sequence[Result]) -> list[int]:
        """The call returns `kept` in the order of their numbers."""
        return _encode(tuple(self._steps), len(self.inputs), frozenset(kept))


@functools.lru_cache(256)
def _encode(steps: tuple[_Step, ...], inputs: int, kept: frozenset[Result]) -> list[int]:
    last_steps: list[int] = []
    for index, (_, arguments, results) in enumerate(steps):
        for argument in arguments:
            if isinstance(argument, Result):
                last_steps[argument.number] = index
        last_steps += [index] * results

    words, input_slots = [len(steps)], iter(range(inputs))
    for index, (op, arguments, _) in enumerate(steps):
        words.append(STEP_OPS.index(op))
        for kind, argument in zip(_TYPES[op], arguments, strict=True):
            if kind.startswith("Optional"):
                words.append(int(argument is not None))
            if isinstance(argument, Result):
                words += [inputs + argument.number, argument.first, argument.width]
            elif argument == _INPUT:
                words += [next(input_slots), 0, -1]
            elif argument is not None:
                words += struct.unpack("q", struct.pack("d" if "float" in kind else "q", argument))
        freed = [n for n, last in enumerate(last_steps) if last == index and Result(n) not in kept]
        words += [len(freed), *(inputs + number for number in freed)]
    return words


def run_step(op: Any, *arguments: Any) -> Sequence[Tensor]:
    results = call(op, *arguments)
    return results if op is ROW_OP else [results]


def _read(kind: str, words: Iterator[int], slots: dict[int, Tensor]) -> Any:
    if kind.startswith("Optional") and not next(words):
        return None
    if "Tensor" in kind:
        tensor, first, width = slots[next(words)], next(words), next(words)
        return tensor if width < 0 else tensor.narrow(-1, first, width)
    return struct.unpack("d" if "float" in kind else "q", struct.pack("q", next(words)))[0]


def run_step_by_step(inputs: Sequence[Tensor], program: Sequence[int]) -> list[Tensor]:
    """What the chain returns, from one call for each step. It also works on fake tensors."""
    slots, words, count = dict(enumerate(inputs)), iter(program), len(inputs)
    for _ in range(next(words)):
        op = STEP_OPS[next(words)]
        for result in run_step(op, *(_read(kind, words, slots) for kind in _TYPES[op])):
            slots[count], count = result, count + 1
        for _ in range(next(words)):
            del slots[next(words)]
    return [tensor for slot, tensor in slots.items() if slot >= len(inputs)]


torch.library.register_fake("quantern::chain", run_step_by_step)

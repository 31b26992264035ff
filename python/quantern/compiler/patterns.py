"""The plain torch forms of the prologues, as Inductor decomposes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from quantern import _flags
from quantern.compiler.nodes import RowCall, known_equal, value_of

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type
Bindings = dict[str, Any]


class Pattern:
    """Yields each way in which a node or a constant matches, given what is bound so far."""

    def __init__(self, match: Callable[[Any, Bindings], Iterator[Bindings]]) -> None:
        self.match = match

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(lambda *state: (b for way in (self, other) for b in way.match(*state)))

    def __add__(self, other: Pattern | float) -> Pattern:
        return call(aten.add, self, other) | call(aten.add, other, self)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return call(aten.mul, self, other) | call(aten.mul, other, self)


def variable(name: str, accepts: Callable[[Any], bool]) -> Pattern:
    def match(subject: Any, bound: Bindings) -> Iterator[Bindings]:
        if accepts(subject) and bound.get(name, subject) == subject:
            yield bound | {name: subject}

    return Pattern(match)


def tensor(name: str, *dtypes: torch.dtype) -> Pattern:
    def accepts(subject: Any) -> bool:
        return (
            isinstance(subject, Node) and getattr(subject.meta.get("val"), "dtype", None) in dtypes
        )

    return variable(name, accepts)


def _match_all(patterns: tuple[Any, ...], subjects: Any, bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
    elif isinstance(patterns[0], Pattern):
        for further in patterns[0].match(subjects[0], bound):
            yield from _match_all(patterns[1:], subjects[1:], further)
    elif not isinstance(subjects[0], Node) and subjects[0] == patterns[0]:
        yield from _match_all(patterns[1:], subjects[1:], bound)


def call(op: Any, *arguments: Any) -> Pattern:
    def match(subject: Any, bound: Bindings) -> Iterator[Bindings]:
        is_op = isinstance(subject, Node) and getattr(subject.target, "overloadpacket", None) is op
        if is_op and not subject.kwargs and len(subject.args) == len(arguments):
            yield from _match_all(arguments, subject.args, bound)

    return Pattern(match)


@functools.cache
def _forms(dtype: torch.dtype) -> list[tuple[int, Pattern]]:
    """Each with the flags of the prologue that rounds to `dtype` where it does."""

    def convert(pattern: Pattern, to: torch.dtype) -> Pattern:
        return pattern if dtype == torch.float32 else call(_CONVERT, pattern, to)

    narrow = functools.partial(convert, to=dtype)
    x = convert(tensor("x", dtype), torch.float32)

    dims = variable("dims", lambda dims: isinstance(dims, list))
    mean = call(aten.mean, call(aten.pow, x, 2) | x * x, dims, True)
    variance = mean + variable("eps", lambda eps: isinstance(eps, (int, float, Node)))
    units = x * (call(aten.rsqrt, variance) | call(aten.pow, variance, -0.5))
    own, fp32 = tensor("weight", dtype), tensor("weight", torch.float32)
    widened = convert(own, torch.float32) | fp32

    up = tensor("up", dtype)
    silu = call(aten.div, x, call(aten.exp, call(aten.neg, x)) + 1) | x * call(aten.sigmoid, x)
    gelu = (x * 0.5) * (call(aten.erf, x * math.sqrt(0.5)) + 1)
    cubic = (x + (x * x * x) * 0.044715) * math.sqrt(2 / math.pi)
    return [
        (_flags.RMS_NORM | _flags.UNIT_OFFSET, narrow(units * (widened + 1))),
        (_flags.RMS_NORM, narrow(units) * own | narrow(narrow(units) * fp32) | narrow(units)),
        (_flags.RMS_NORM | _flags.ROUND_ONCE, narrow(units * (widened | own))),
        (_flags.SILU_MUL, narrow(silu) * up),
        (_flags.GELU_MUL, narrow(gelu) * up),
        (_flags.GELU_TANH_MUL, narrow((x * 0.5) * (call(aten.tanh, cubic) + 1)) * up),
    ]


def _mismatch(bound: Bindings, value: torch.Tensor) -> str | None:
    shape = value.shape
    if not is_contiguous_or_false(value):
        return "its result is not contiguous, and ours would be"
    if "dims" in bound and bound["dims"] not in ([-1], [len(shape) - 1]):
        return "it normalizes over other dimensions than the last"
    if isinstance(bound.get("eps"), Node):
        return "its eps is a tensor"
    if not 0 <= bound.get("eps", 0) < torch.finfo(torch.float32).max:
        return f"its eps is {bound['eps']}"
    for name, expected in (("x", shape), ("up", shape), ("weight", shape[-1:])):
        if name in bound and not known_equal(value_of(bound[name]).shape, expected):
            return f"its {name} is broadcast, or differs from row to row"
    return None


def plain_prologue(node: Node) -> RowCall | str | None:
    """The prologue whose values `node` holds, or why one that it resembles does not serve."""
    value = node.meta.get("val")
    if not torch.is_tensor(value) or value.dtype not in _flags.OUTPUT_DTYPES:
        return None
    reason = None
    for flags, form in _forms(value.dtype):
        for bound in form.match(node, {}):
            if (reason := _mismatch(bound, value)) is None:
                tensors = bound["x"], bound.get("up"), bound.get("weight")
                return RowCall(
                    *tensors, float(bound["eps"]) if "eps" in bound else None, flags=flags
                )
    return reason


def addends(node: Node) -> tuple[Node, Node] | None:
    """Those of a sum of two tensors like itself, if it is contiguous."""
    value = value_of(node)
    if not is_contiguous_or_false(value):
        return None
    for bound in (tensor("x", value.dtype) + tensor("residual", value.dtype)).match(node, {}):
        if all(known_equal(value_of(part).shape, value.shape) for part in bound.values()):
            return bound["x"], bound["residual"]
    return None

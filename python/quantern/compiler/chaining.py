"""Merges runs of our ops into single calls, within which their kernels overlap."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from quantern._chain import CHAIN, ROW_OP, Chain, Result
from quantern.compiler import nodes
from quantern.compiler.report import Report, place_of

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_STEP_NAMES = {
    "row_op": "row op",
    "block_fp8_gemm": "GEMM",
    "block_fp8_linear": "linear",
    "weight_only_linear": "linear",
    "scaled_gemm": "GEMM",
    "scaled_linear": "linear",
    "linear": "linear",
}


class _Run:
    """Calls that no foreign op has to come between."""

    def __init__(self) -> None:
        self.chain = Chain()
        self.calls: list[Node] = []
        # The nodes that hold results of the calls, and those that hold columns of such.
        self.results: dict[Node, Result] = {}
        self.windows: dict[Node, Result] = {}
        # All other nodes that depend on the calls. They will follow the merged one.
        self.waiting: dict[Node, None] = {}
        self._order: list[Node] = []
        self._lists: dict[Node, list[Result]] = {}

    def can_take(self, call: Node) -> bool:
        return all(n in self.windows or n not in self.waiting for n in call.all_input_nodes)

    def take(self, call: Node) -> None:
        arguments: Any = torch.fx.node.map_arg(call.args, lambda n: self._result(n) or n)
        count = len(call.meta["val"]) if call.target is ROW_OP else 1
        results = self.chain.add(call.target, count, *arguments)
        self.calls.append(call)
        self._order.append(call)
        if call.target is ROW_OP:
            self._lists[call] = results
        else:
            self.results[call] = results[0]

    def pass_by(self, node: Node) -> None:
        self._order.append(node)
        sources = node.all_input_nodes
        if node.target is operator.getitem and sources[0] in self._lists:
            index: Any = node.args[1]
            self.results[node] = self._lists[sources[0]][index]
        elif any(source in self.results or source in self.waiting for source in sources):
            self.waiting[node] = None
            if window := self._window(node):
                self.windows[node] = window

    def _result(self, node: Node) -> Result | None:
        return self.results.get(node) or self.windows.get(node)

    def _window(self, node: Node) -> Result | None:
        is_part = node.target is operator.getitem and node.all_input_nodes[0].target in _SPLITS
        if not is_part and node.target is not aten.slice.Tensor:
            return None
        cut = node.all_input_nodes[0] if is_part else node
        source, dims = cut.all_input_nodes[0], cut.args[2:3] if is_part else cut.args[1:2]
        whole, part, result = nodes.value_of(source), nodes.value_of(node), self._result(source)
        # Scales may be column-major, and a slice may take every other column.
        if (
            not result
            or dims not in ((-1,), (whole.dim() - 1,))
            or not nodes.known_equal(part.stride(-1), 1)
        ):
            return None
        first, width = part.storage_offset() - whole.storage_offset(), part.shape[-1]
        if not (is_concrete_int(first) and is_concrete_int(width) and width > 0):
            return None
        return Result(result.number, result.first + int(first), int(width))

    def merge(self, end: Node, report: Report) -> None:
        """Puts one call before `end`, the first node that the run has not seen."""
        if len(self.calls) < 2:
            return
        names = ", ".join(_STEP_NAMES[call.target._opname] for call in self.calls)  # type: ignore[union-attr]
        report.chained.append(f"{place_of(self.calls[0])} to {place_of(self.calls[-1])}: {names}")
        inside = set(self.calls)
        for node in reversed(self.waiting):
            is_view = node in self.windows or node.target in _SPLITS
            if is_view and inside.issuperset(node.users):
                inside.add(node)
        wanted = {n: result for n, result in self.results.items() if not inside.issuperset(n.users)}
        kept = sorted(set(wanted.values()))
        merged = nodes.insert(
            end, CHAIN, self.chain.inputs, self.chain.program(kept), like=self.calls[0]
        )
        for node, result in wanted.items():
            node.replace_all_uses_with(
                nodes.item(merged, kept.index(result)), lambda user: user not in inside
            )
        for node in self.waiting:
            if node not in inside:
                end.prepend(node)
        for node in reversed(self._order):
            if node in inside or node in self.results:
                end.graph.erase_node(node)


def _is_fence(node: Node) -> bool:
    """Whether other nodes must not be moved across this one."""
    tags = getattr(node.target, "tags", ())
    return node.is_impure() or torch.Tag.nondeterministic_seeded in tags


def chain(graph: Graph, report: Report) -> None:
    run = _Run()
    for node in list(graph.nodes):
        is_ours = nodes.is_our_call(node)
        if not run.can_take(node) if is_ours else _is_fence(node):
            run.merge(node, report)
            run = _Run()
        if is_ours:
            run.take(node)
        else:
            run.pass_by(node)
    graph.eliminate_dead_code()

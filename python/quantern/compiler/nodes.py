"""Reading and writing the nodes of Inductor's functional graph."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from quantern import _flags
from quantern._chain import ROW_OP, STEP_OPS
from quantern._outputs import output_dtypes


def value_of(node: Node) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def known_equal(first: Any, second: Any) -> bool:
    """Asks without adding a guard, which could force a recompilation."""
    return statically_known_true(sym_eq(first, second))


def is_our_call(node: Node) -> bool:
    """A call that only allocates, with constant options and no promise about its neighbours."""
    if node.target not in STEP_OPS or node.kwargs:
        return False
    constant = all(torch.is_tensor(source.meta.get("val")) for source in node.all_input_nodes)
    return constant and not flags_of(node) & _flags.OVERLAP


def flags_of(node: Node) -> int:
    flags = node.args[-1]
    assert isinstance(flags, int)
    return flags


def insert(before: Node, target: Any, *arguments: Any, like: Node | None = None) -> Node:
    """A new call, with its fake result and the source location of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    origin = (like or before).meta
    node.meta = {key: origin[key] for key in ("stack_trace", "nn_module_stack") if key in origin}
    values = torch.fx.node.map_arg(arguments, value_of)
    mode = detect_fake_mode(values)
    assert mode is not None
    with mode:
        node.meta["val"] = target(*values)
    return node


def item(call: Node, index: int) -> Node:
    return insert(call.next, operator.getitem, call, index, like=call)


def items_of(call: Node) -> list[tuple[int, Node]]:
    """The nodes that pick a call's results, with their indices."""
    return [(user.args[1], user) for user in call.users if isinstance(user.args[-1], int)]  # type: ignore[misc]


class RowCall(NamedTuple):
    """The arguments of torch.ops.quantern.row_op."""

    x: Node
    second: Node | None = None
    operand: Node | None = None
    constant: float | None = None
    block_size: int | None = None
    given: Node | None = None
    given_zero_points: Node | None = None
    group_rows: int = 0
    group_columns: int = 0
    offset: int = 0
    flags: int = 0

    def results(self) -> list[str]:
        names = list(output_dtypes(self.flags))
        if not names or self.flags & _flags.KEEP_VALUES:
            names.append("values")
        return [*names, "sum"] if self.flags & _flags.RMS_NORM and self.second else names

    def insert(self, before: Node, like: Node | None = None) -> dict[str, Node]:
        call = insert(before, ROW_OP, *self, like=like)
        return {name: item(call, index) for index, name in enumerate(self.results())}


def row_call(node: Node) -> RowCall | None:
    arguments: Any = node.args
    return RowCall(*arguments) if node.target is ROW_OP and is_our_call(node) else None


def erase(call: Node) -> None:
    """Removes a call that nothing reads any more, with the nodes that pick its results."""
    for user in list(call.users):
        call.graph.erase_node(user)
    call.graph.erase_node(call)


def replace_row_op(node: Node, results: dict[str, Node]) -> None:
    """Hands the readers of each result of a row op the one of the same name."""
    arguments: Any = node.args
    names = RowCall(*arguments).results()
    for index, picked in items_of(node):
        if picked.users:
            picked.replace_all_uses_with(results[names[index]])
    erase(node)

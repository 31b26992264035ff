"""Moves quantizers into the prologues before them, and residual adds into the norms after them."""

import operator
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from quantern import _flags
from quantern._chain import (
    GEMM,
    LINEAR,
    ROW_OP,
    SCALED_GEMM,
    SCALED_LINEAR,
    STEP_OPS,
    UNQUANTIZED,
    WEIGHT_ONLY,
)
from quantern._library import ops
from quantern._outputs import block_quantizer, token_quantizer
from quantern.compiler import nodes
from quantern.compiler.nodes import RowCall, row_call
from quantern.compiler.patterns import addends, plain_prologue
from quantern.compiler.report import Report, place_of

_RESHAPE = torch.ops.aten.reshape.default
# The linears that multiply 16-bit input as it is.
_PLAIN_READERS = (WEIGHT_ONLY, UNQUANTIZED)
_NAMES = {
    _flags.RMS_NORM: "RMSNorm",
    _flags.SILU_MUL: "SiLU·mul",
    _flags.GELU_MUL: "GELU·mul",
    _flags.GELU_TANH_MUL: "GELU·mul",
    _flags.HADAMARD: "Hadamard",
}


def fuse(graph: Graph, report: Report) -> None:
    for node in list(graph.nodes):
        _free_residual(node)
        _reshape_afterwards(node)
    graph.eliminate_dead_code()
    # This also visits the nodes that it adds further on.
    for node in graph.nodes:
        _fuse_quantizer(node, report)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        _fuse_add(node, report)
    graph.eliminate_dead_code()


def _free_residual(node: Node) -> None:
    """Makes a norm that updates its residual in place return the sum, so that it can be merged."""
    wrapper = torch.ops.higher_order.auto_functionalized_v2
    if node.target is not wrapper or node.args[0] is not ops.row_op_residual.default:
        return
    options: dict[str, Any] = dict(node.kwargs)
    call = RowCall(**{name: options.pop(name) for name in RowCall._fields})
    bases = options.pop("_all_bases")
    is_view = options != {"_residual_base_index": 0}
    feeds_ours = any(user.target in STEP_OPS for picked in node.users for user in picked.users)
    if is_view or not feeds_ours or not isinstance(call.flags, int):
        return
    results = list(call._replace(second=bases[0]).insert(node).values())
    for index, picked in nodes.items_of(node):
        if picked.users:  # The op returns three tensors, and the wrapper adds the residual.
            picked.replace_all_uses_with(results[-1 if index == 3 else index])
    nodes.erase(node)


def _reshape_afterwards(linear: Node) -> None:
    """Lets a linear read a prologue directly, where only its leading dimensions were regrouped."""
    if linear.target not in (LINEAR, SCALED_LINEAR, *_PLAIN_READERS) or not nodes.is_our_call(
        linear
    ):
        return
    reshaped = linear.all_input_nodes[0]
    if reshaped.target is not _RESHAPE:
        return
    source, shape = cast(tuple[Node, list[Any]], reshaped.args)
    widths = (nodes.value_of(node).shape[-1:] for node in (source, reshaped))
    if nodes.known_equal(*widths) and isinstance(_prologue_of(source), RowCall):
        channels = nodes.value_of(linear).shape[-1]
        if isinstance(channels, int) and channels > 0:
            direct = nodes.insert(linear, linear.target, source, *linear.args[1:])
            linear.replace_all_uses_with(
                nodes.insert(linear, _RESHAPE, direct, [*shape[:-1], channels])
            )


def _quantizer_of(reader: Node, value: Node) -> RowCall | None:
    """How `reader` quantizes `value`, if that is the first thing that it does."""
    if not nodes.is_our_call(reader) or reader.args[0] is not value:
        return None
    if reader.target is LINEAR:
        k_offset: Any = reader.args[-2]
        options = block_quantizer(
            k_offset, bool(nodes.flags_of(reader) & _flags.POWER_OF_TWO_SCALES)
        )
        return RowCall(value, None, None, None, None, None, None, *options)
    if reader.target is SCALED_LINEAR:
        scale, zero_point, weight, _, sums = cast(tuple[Any, ...], reader.args[1:6])
        given = [nodes.value_of(node) for node in (scale, zero_point) if node is not None]
        if not all(nodes.known_equal(tensor.numel(), 1) for tensor in given):
            return None  # The linear refuses it, where a quantizer would broadcast it.
        options = token_quantizer(nodes.value_of(weight).dtype, scale is not None, sums is not None)
        return RowCall(value, None, None, None, None, scale, zero_point, *options)
    call = row_call(reader)
    return call if call and not call.flags & _flags.PROLOGUE else None


def _prologue_of(value: Node) -> RowCall | str | None:
    if value.target is not operator.getitem:
        return plain_prologue(value)
    call = row_call(value.all_input_nodes[0])
    return call if call and not call.flags & _flags.CODES and value.args[1] == 0 else None


def _obstacle(prologue: RowCall, quantizer: RowCall, position: Node) -> str | None:
    if prologue.flags & _flags.GATED and prologue.operand:
        return "it has counts, and the quantizer after it has none"
    if quantizer.group_rows != 1 and not quantizer.flags & _flags.STATIC_SCALES:
        return "the quantizer's scales span rows"
    if quantizer.offset and not prologue.flags & _flags.GATED:
        return "the quantizer's groups have an offset"
    if not _precede([quantizer.given, quantizer.given_zero_points], position):
        return "the quantizer's scales are computed after it"
    return None


def _precede(sources: list[Node | None], position: Node) -> bool:
    return all(source is None or source < position for source in sources)


def _fuse_quantizer(value: Node, report: Report) -> None:
    """Quantizes `value` once for all that do so in the same way, within its prologue if it can."""
    readers: dict[RowCall, list[Node]] = {}
    for reader in sorted(value.users):
        if quantizer := _quantizer_of(reader, value):
            readers.setdefault(quantizer, []).append(reader)
    prologue = _prologue_of(value)
    # Our own prologue is replaced where it stands, since its sum may have earlier readers.
    position = value.all_input_nodes[0] if prologue and value.target is operator.getitem else value
    if isinstance(prologue, RowCall) and not readers:
        if any(_is_plain_reader(user, value) for user in value.users):
            return _adopt(value, prologue, report) if position is value else None
        prologue = "no quantizer or quantized linear reads it directly"
    for quantizer, group in readers.items():
        if isinstance(prologue, RowCall):
            if not (obstacle := _obstacle(prologue, quantizer, position)):
                return _fuse(value, position, prologue, quantizer, group, report)
            report.missed.append(f"{place_of(value)}: {obstacle}")
        if len(group) > 1:
            report.fused.append(f"{place_of(group[0])}: one quantizer for {len(group)} readers")
            _hand_over(quantizer.insert(group[0]), group)
    if isinstance(prologue, str) and value.users and not _is_part_of_a_prologue(value):
        report.missed.append(f"{place_of(value)}: {prologue}")
    return None


def _is_plain_reader(reader: Node, value: Node) -> bool:
    return reader.target in _PLAIN_READERS and nodes.is_our_call(reader) and reader.args[0] is value


def _adopt(value: Node, prologue: RowCall, report: Report) -> None:
    """Makes a prologue that has no quantizer one of our ops, so that it does not end a chain."""
    name = _NAMES[prologue.flags & _flags.PROLOGUE]
    report.fused.append(f"{place_of(value)}: {name} as one op, before a linear with 16-bit input")
    value.replace_all_uses_with(prologue.insert(value)["values"])


def _is_part_of_a_prologue(value: Node) -> bool:
    """A norm before its weight looks like one without."""
    later = [*value.users, *(further for user in value.users for further in user.users)]
    return any(
        isinstance(call := plain_prologue(node), RowCall) and call.x < value for node in later
    )


def _fuse(
    value: Node,
    position: Node,
    prologue: RowCall,
    quantizer: RowCall,
    readers: list[Node],
    report: Report,
) -> None:
    name = _NAMES[prologue.flags & _flags.PROLOGUE]
    report.fused.append(f"{place_of(value)}: {name} with the quantizer of {len(readers)} reader(s)")
    # A reader may also take the value in another way, such as for its bias.
    shared = any(user not in readers or value in user.args[1:] for user in value.users)
    flags = prologue.flags + quantizer.flags + (_flags.KEEP_VALUES if shared else 0)
    fused = quantizer._replace(
        x=prologue.x,
        second=prologue.second,
        operand=prologue.operand,
        constant=prologue.constant,
        block_size=prologue.block_size,
        flags=flags,
    )
    results = fused.insert(position)
    _hand_over(results, readers)
    if shared:
        value.next.prepend(results["values"])  # Where `fuse` will come to it.
        value.replace_all_uses_with(results["values"])
    if position is not value:
        nodes.replace_row_op(position, results)


def _hand_over(results: dict[str, Node], readers: list[Node]) -> None:
    """Gives readers the codes and scales that they would have made."""
    for reader in readers:
        if reader.target is ROW_OP:
            nodes.replace_row_op(reader, results)
            continue
        flags = nodes.flags_of(reader) & _flags.BATCH_INVARIANT
        flags += _flags.OUTPUT_DTYPES[nodes.value_of(reader).dtype]
        if reader.target is LINEAR:
            call = GEMM, results["codes"], results["scales"], *reader.args[1:-1]
        else:
            scales = (
                results.get("scales", reader.args[1]),
                results.get("zero_points", reader.args[2]),
            )
            call = SCALED_GEMM, results["codes"], *scales, *reader.args[3:-1]
        reader.replace_all_uses_with(nodes.insert(reader, *call, flags))
        reader.graph.erase_node(reader)


def _fuse_add(node: Node, report: Report) -> None:
    call = row_call(node)
    if (
        not call
        or not call.flags & _flags.RMS_NORM
        or call.second
        or not (parts := addends(call.x))
    ):
        return
    if not _precede([call.operand, call.given, call.given_zero_points], call.x):
        report.missed.append(f"{place_of(node)}: its weight or scales are computed after its add")
        return
    report.fused.append(f"{place_of(node)}: the residual add with RMSNorm")
    results = call._replace(x=parts[0], second=parts[1]).insert(call.x, like=node)
    nodes.replace_row_op(node, results)
    call.x.replace_all_uses_with(results["sum"])

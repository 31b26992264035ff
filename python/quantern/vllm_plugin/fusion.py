"""Our pass within vLLM's, which runs it after its own fusions and before it lowers its norms."""

from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context

import quantern
from quantern import _flags
from quantern._chain import STEP_OPS
from quantern.compiler import Pass, nodes
from quantern.compiler.nodes import RowCall

_RESHAPE = torch.ops.aten.reshape.default


def _feeds_ours(value: Node) -> bool:
    return any(
        user.target in STEP_OPS or (user.target is _RESHAPE and _feeds_ours(user))
        for user in value.users
    )


def _row_call(
    x: Node,
    residual: Node | None,
    weight: Node | None,
    epsilon: Any,
    variance_size: int | None = None,
) -> RowCall | None:
    """The same norm as our op, if that has its meaning."""
    value = nodes.value_of(x)
    if variance_size is not None or not isinstance(epsilon, float):
        return None
    if residual is not None:
        other = nodes.value_of(residual)
        if other.dtype != value.dtype or not nodes.known_equal(other.shape, value.shape):
            return None
    flags = _flags.RMS_NORM
    if weight is not None:
        factors = nodes.value_of(weight)
        if not nodes.known_equal(factors.shape, value.shape[-1:]):
            return None
        if factors.dtype not in (value.dtype, torch.float32):
            return None
        # vLLM rounds to the weight's dtype before it multiplies.
        flags += _flags.ROUND_ONCE if factors.dtype != value.dtype else 0
    return RowCall(x, residual, weight, epsilon, flags=flags)


def _adopt_norm(node: Node) -> None:
    """Takes a norm beside one of our ops. Inductor fuses the others, such as those before RoPE."""
    arguments: Any = node.args
    if node.target is torch.ops.vllm_ir.rms_norm.default:
        results, arguments = [(0, node)], (arguments[0], None, *arguments[1:])
    elif node.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
        results = nodes.items_of(node)
    else:
        return
    follows_ours = arguments[0].target in STEP_OPS
    if node.kwargs or not (follows_ours or any(_feeds_ours(value) for _, value in results)):
        return
    dense = all(is_contiguous_or_false(nodes.value_of(value)) for _, value in results)
    if dense and (call := _row_call(*arguments)):
        ours = list(call.insert(node).values())
        for index, value in results:
            value.replace_all_uses_with(ours[index])
        nodes.erase(node)


class QuanternPass(InductorPass):
    """It first runs `earlier`, the user's own pass."""

    def __init__(self, earlier: InductorPass | None = None) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self.earlier and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        for node in list(graph.nodes):
            _adopt_norm(node)
        Pass()(graph)

    def uuid(self) -> str:
        """vLLM's compile cache hashes this, and so our version and source."""
        return repr(
            (Pass().uuid(), quantern.is_batch_invariant(), self.earlier and self.earlier.uuid())
        )

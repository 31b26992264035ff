"""Compiling with the pass, and reading the graph that it leaves."""

import operator
from unittest import mock

import torch

from quantern import _chain, _flags, compiler

_PROLOGUES = {
    _flags.RMS_NORM: "norm",
    _flags.SILU_MUL: "silu",
    _flags.GELU_MUL: "gelu",
    _flags.GELU_TANH_MUL: "gelu",
    _flags.HADAMARD: "hadamard",
}


def _name(node):
    if node.target is not _chain.ROW_OP:
        return node.target.__name__.partition(".")[0].removeprefix("block_fp8_")
    flags = node.args[-1]
    parts = ["add"] * bool(flags & _flags.RMS_NORM and node.args[1])
    parts += [name for flag, name in _PROLOGUES.items() if flags & flag]
    return "+".join(parts + ["quantize"] * bool(flags & _flags.CODES))


def _names(graph):
    calls = (node for node in graph.nodes if node.op == "call_function")
    return [_name(node) for node in calls if node.target is not operator.getitem]


class Compiled:
    """`function` under the pass, with the ops of its last graph once fused, and once chained."""

    def __init__(self, function, **options):
        torch.compiler.reset()
        self._function = torch.compile(function, backend="quantern", fullgraph=True, **options)
        self.graphs = 0

    def __call__(self, *arguments, **keywords):
        chain = compiler.chain

        def record(graph, report):
            self.fused, self.report = _names(graph), report
            chain(graph, report)
            graph.lint()
            self.chained = _names(graph)
            self.graphs += 1

        uncached = torch._inductor.config.patch(fx_graph_cache=False)
        with torch.no_grad(), uncached, mock.patch.object(compiler, "chain", record):
            return self._function(*arguments, **keywords)

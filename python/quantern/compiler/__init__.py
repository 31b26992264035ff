"""The torch.compile pass: `torch.compile(model, backend="quantern")`. See docs/compile.md."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import guard_float

from quantern.compiler.chaining import chain
from quantern.compiler.fusion import fuse
from quantern.compiler.report import Report

__all__ = ["Pass", "Report", "backend", "explain"]

_SLOT = "post_grad_custom_post_pass"


@functools.cache
def _source_digest() -> str:
    """The pass leans on the ops' flags and fake rules, so this covers the whole package."""
    digest = hashlib.sha256(metadata.version("quantern").encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Pass(CustomGraphPass):
    """For Inductor's `post_grad_custom_post_pass`. It first runs `earlier`, a pass or a list."""

    def __init__(self, earlier: Any = None, report: Report | None = None) -> None:
        self.earlier = (
            list(earlier) if isinstance(earlier, (list, tuple)) else [earlier] * bool(earlier)
        )
        self.report = report

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        report = self.report or Report()
        fuse(graph, report)
        chain(graph, report)

    def uuid(self) -> Any:
        """None turns Inductor's cache off: for a report, or a pass that has no key of its own."""
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.earlier]
        return None if self.report or not all(keys) else (_source_digest(), *keys)


def _fix_epsilons(graph: Graph) -> None:
    """Under `dynamic=True` a float attribute becomes a tensor, unless its value is guarded."""
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat):
            later = (further.target for user in node.users for further in user.users)
            if any(target in (torch.rsqrt, torch.pow, "rsqrt", "pow") for target in later):
                guard_float(value)


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    report: Report | None = None,
) -> Callable[..., Any]:
    """Inductor, with its modes and options, and with the pass after any that is installed."""
    _fix_epsilons(graph.graph)
    settings = dict(list_mode_options(mode) if mode else {})
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    settings[_SLOT] = Pass(settings.get(_SLOT, getattr(config, _SLOT)), report)
    compiled: Callable[..., Any] = compile_fx(graph, inputs, config_patches=settings)  # type: ignore[assignment]
    return compiled


def explain(model: Callable[..., Any], *arguments: Any, **keywords: Any) -> Report:
    """Compile `model` afresh and call it once; return what the pass fused and what it left."""
    report = Report()
    with torch.no_grad():
        torch.compile(model, backend=functools.partial(backend, report=report))(
            *arguments, **keywords
        )
    return report

"""The ops have no gradients. Torch would only warn of that, and leave them at zero.

An autograd kernel in Python would double the cost of an eager call, so `call` does its work, and
only torch.compile's tracing has one.
"""

import functools
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("quantern::no_gradient", mutates_args=())
def _no_gradient(upstream: Tensor, like: Tensor, name: str) -> Tensor:
    """An op, so that compiling a model does not fail, but its backward pass does."""
    raise RuntimeError(f"{name} has no gradient: Quantern is for inference")


@_no_gradient.register_fake
def _like(upstream: Tensor, like: Tensor, name: str) -> Tensor:
    return torch.empty_like(like)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        context.mark_dirty(result)
        context.op_name = name
        context.sources = [(source.shape, source.dtype) for source in sources]
        return result

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        likes = (upstream.new_empty(shape, dtype=dtype) for shape, dtype in context.sources)
        return None, None, *(_no_gradient(upstream, like, context.op_name) for like in likes)


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def _may_record(result: Tensor) -> bool:
    """Torch refuses a history of writes to a parameter, or to a part from `split`."""
    views = torch._C._autograd
    if result._is_view() and views._get_creation_meta(result) != views.CreationMeta.DEFAULT:
        return False
    return result.is_floating_point() and not (result.is_leaf and result.requires_grad)


def _below_autograd(op: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        results = op(*arguments)
    sources = [tensor for tensor in _tensors_in(arguments) if tensor.requires_grad]
    if sources and torch.is_grad_enabled():
        declared = zip(op._schema.arguments, arguments, strict=True)
        for result in _tensors_in([results, [given for own, given in declared if own.is_write]]):
            if _may_record(result):
                _Refusal.apply(result, op.name(), *sources)
    return results


def refuse_traced_gradients(op: Any) -> None:
    op.py_impl(torch._C.DispatchKey.Autograd)(functools.partial(_below_autograd, op))


def call(op: Any, *arguments: Any) -> Any:
    """`op(*arguments)`. A backward pass that reaches its results raises an error."""
    is_tracked = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if is_tracked and torch._C._any_requires_grad(*arguments):
        return _below_autograd(op, *arguments)
    return op(*arguments)

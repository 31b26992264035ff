"""Puts Quantern's layers in the place of a model's linears and experts."""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from quantern.models.experts import joined
from quantern.models.merging import merge_projections
from quantern.models.values import give_values_if_read

# Else glibc keeps the holes that replaced weights leave in its heap: half as much again.
_return_free_memory = ctypes.CDLL(None).malloc_trim


@contextlib.contextmanager
def naming(module: str) -> Iterator[None]:
    """Says in an error which module it is about."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{module}: {error}") from error


def plain_linear(weight: Tensor, bias: Tensor | None = None) -> torch.nn.Linear:
    """It wraps the tensors."""
    linear = torch.nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = weight.shape
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = torch.nn.Parameter(bias, requires_grad=False)
    return linear


@torch.no_grad()
def replace_modules(
    model: Any, names: Iterable[str], linears_of: Callable[[str, Any], list[Any]], activity: str
) -> None:
    """`linears_of(name, module)` gives the new layer of a linear, or all those of experts.

    Each parent is finished before the next, so that no more than its weights exist twice.
    """
    children = defaultdict(list)
    for name in names:
        children[name.rpartition(".")[0]].append(name)
    # There, keys and values may come from another input than the queries.
    crosses = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    for parent, members in tqdm(children.items(), desc=activity):
        for name in members:
            module = model.get_submodule(name)
            linears = linears_of(name, module)
            is_linear = isinstance(module, torch.nn.Linear)
            model.set_submodule(name, linears[0] if is_linear else joined(linears, module.act_fn))
            if is_linear:
                own = name.rpartition(".")[2]
                give_values_if_read(model.get_submodule(parent), own, module.weight.dtype)
            del linears, module
            _return_free_memory(0)
        if not crosses:
            merge_projections(model.get_submodule(parent))
        _return_free_memory(0)
    model.eval()

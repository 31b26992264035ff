"""Perplexity, and the distance from a model that does not quantize."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantern.models.experts import through_experts
from quantern.models.schemes import QuantizedLinear
from quantern.models.values import values_of
from quantern.nn import Fp8Experts, WeightOnlyExperts


class Quality(NamedTuple):
    tokens: int
    perplexity: float
    reference_perplexity: float
    divergence: float  # The mean KL divergence from the reference, in nats.
    agreement: float  # The share of tokens at which both would choose the same.


def _in_torch(layer: QuantizedLinear, x: Tensor) -> Tensor:
    return F.linear(x, values_of(layer, x.dtype), layer.bias)


def _redo_in_torch(layer: Any, arguments: tuple[Tensor, ...], _: Tensor) -> Tensor:
    if isinstance(layer, QuantizedLinear):
        return _in_torch(layer, *arguments)

    def layers_of(expert: int) -> Iterable[Callable[[Tensor], Tensor]]:
        return (functools.partial(_in_torch, linear) for linear in layer.layers_of(expert))

    x, ids, weights = arguments
    return through_experts(x, ids, weights, layer.experts, layers_of, F.silu)


@contextlib.contextmanager
def dequantized(model: Any) -> Iterator[None]:
    """Within it, torch multiplies unquantized input by each weight's values, one at a time."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, QuantizedLinear | Fp8Experts | WeightOnlyExperts):
                hooks.enter_context(module.register_forward_hook(_redo_in_torch, prepend=True))
        yield


@torch.no_grad()
def measure_quality(model: Any, reference: Any | None, windows: Iterable[Tensor]) -> Quality:
    """Each window of token ids is read afresh. The default reference is the model, dequantized."""

    def predictions(source: Any, ids: Tensor) -> Tensor:
        logits: Tensor = source(ids[None].to(source.device), use_cache=False).logits[0, :-1]
        return logits.to(model.device).float().log_softmax(-1)

    totals, tokens = torch.zeros(4, dtype=torch.float64), 0
    for ids in windows:
        own = predictions(model, ids)
        with dequantized(model) if reference is None else contextlib.nullcontext():
            other = predictions(reference or model, ids)
        if own.shape != other.shape:
            raise ValueError(f"the reference has {other.shape[1]} tokens, expected {own.shape[1]}")
        following = ids[1:].to(own.device)
        sums = [F.nll_loss(predicted, following, reduction="sum") for predicted in (own, other)]
        sums.append(F.kl_div(own, other, reduction="sum", log_target=True))
        sums.append((own.argmax(-1) == other.argmax(-1)).sum())
        totals += torch.stack(sums).cpu()
        tokens += len(following)
    loss, other_loss, divergence, agreement = (totals / tokens).tolist()
    return Quality(tokens, math.exp(loss), math.exp(other_loss), divergence, agreement)

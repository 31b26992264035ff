"""What the layers' `merge` methods share."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from quantern._outputs import BLOCK


def check_alike(kind: type, layers: Sequence[Any], *names: str) -> None:
    if not layers:
        raise ValueError("layers is empty, expected at least one")
    for index, layer in enumerate(layers):
        if not isinstance(layer, kind):
            raise ValueError(f"layer {index} is {type(layer).__name__}, expected {kind.__name__}")
        for name in names:
            value, expected = getattr(layer, name), getattr(layers[0], name)
            if value != expected:
                raise ValueError(f"layer {index} has {name} {value}, expected {expected}")


def check_whole_blocks(spans: Sequence[tuple[int, int]]) -> None:
    """For layers with block scales, each given as its offset within a block and its channels."""
    for index, (before, (offset, _)) in enumerate(pairwise(spans), 1):
        if sum(before) % BLOCK or offset:
            raise ValueError(
                f"layer {index} would start inside a block of scales, expected the layers"
                f" before it to end at a multiple of {BLOCK}"
            )


def split_rows(layer: Any, widths: Sequence[int]) -> list[slice]:
    if not widths or min(widths) < 1 or sum(widths) != layer.out_features:
        raise ValueError(
            f"widths is {list(widths)}, expected positive ones that add up to {layer.out_features}"
        )
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def rows_of(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def joined_bias(layers: Sequence[Any]) -> Tensor | None:
    """With zeros for the layers that have none, unless that is all of them."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    if not biases:
        return None
    return torch.cat(
        [
            biases[0].new_zeros(layer.out_features) if layer.bias is None else layer.bias
            for layer in layers
        ]
    )

"""What the layers' `merge` methods share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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

"""AutoAWQ's scales of an activation that has no gate, as in StarCoder2 and GPT-NeoX.

The next linear's columns are stored multiplied by them, so the activation divides by them.
"""

from typing import Any

import torch
from torch import Tensor

from quantern.models.checkpoint import Checkpoint


def _divide(activation: Any, _: Any, values: Tensor) -> Tensor:
    scales: Tensor = activation.scales
    return values / scales


def add_activation_scales(model: Any, checkpoint: Checkpoint) -> None:
    """To a model on the meta device. transformers then loads and saves them as any parameter."""
    for name, module in model.named_modules():
        key = checkpoint.keys_of(name).get("scales")
        if key is None or hasattr(module, "scales") or checkpoint.quantized_key(name):
            continue
        if module._modules or module._parameters:
            raise ValueError(f"{key} is given, expected scales only for an activation or for codes")
        scales = torch.empty_like(checkpoint.read(name)["scales"], device="meta")
        module.scales = torch.nn.Parameter(scales.to(model.config.dtype), requires_grad=False)
        module.register_forward_hook(_divide)

"""transformers' stacked experts, seen as the linears that checkpoints store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation

from quantern.models.hooks import has_hooks
from quantern.nn import Fp8Experts, WeightOnlyExperts

PARTS = ("gate_proj", "up_proj", "down_proj")
_STACKS = {"gate_up_proj": PARTS[:2], "down_proj": PARTS[2:]}

Layer = Callable[[Tensor], Tensor]


def is_stack_of_weights(module: torch.nn.Module) -> bool:
    weight = module._parameters.get("down_proj")
    return weight is not None and weight.dim() == 3


def is_experts(module: Any) -> bool:
    """Whether it computes just `down(activation(gate) * up)`, from [E, 2I, H] and [E, H, I]."""
    return (
        is_stack_of_weights(module)
        and dict(module.named_parameters()).keys() == _STACKS.keys()
        and not getattr(module, "is_transposed", True)
        and module.is_concatenated
        and module._apply_gate.__name__ == "_default_apply_gate"
    )


def linear_shapes(module: Any) -> dict[str, tuple[int, int]]:
    """Outputs and inputs, by the name below `module`, which may also be a linear itself."""
    if isinstance(module, torch.nn.Linear):
        return {"": (module.out_features, module.in_features)}
    count, hidden, intermediate = module.down_proj.shape
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return {
        f"{expert}.{part}": shape
        for expert in range(count)
        for part, shape in zip(PARTS, shapes, strict=True)
    }


def unstacked(stacks: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
    """Views of `gate_up_proj`, `down_proj` and their scales, each with its linear and name."""
    for name, stack in stacks.items():
        kind = next((kind for kind in _STACKS if name.startswith(kind)), None)
        if kind is None or stack.dim() != 3:
            raise ValueError(f"{name} is {list(stack.shape)}, expected stacked weights or scales")
        for expert, both in enumerate(stack):
            parts = _STACKS[kind]
            for part, tensor in zip(parts, both.chunk(len(parts)), strict=False):
                yield f"{expert}.{part}", "weight" + name.removeprefix(kind), tensor


def through_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    layers_of: Callable[[int], Iterable[Layer]],
    activation: Layer,
) -> Tensor:
    """One expert after another. It reads the ids on the host."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids < count].unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up, down = layers_of(expert)
        rows = x[tokens]
        values = down(activation(gate(rows)) * up(rows))
        out.index_add_(0, tokens, values.float() * weights[tokens, slots, None])
    return out.to(x.dtype)


class LoopedExperts(torch.nn.Module):
    """For experts that the grouped kernels do not take. A CUDA graph cannot hold it."""

    def __init__(self, experts: Sequence[Sequence[torch.nn.Module]], activation: Layer) -> None:
        super().__init__()
        self.experts = len(experts)
        self.activation = activation
        for index, layers in enumerate(experts):
            self.add_module(str(index), torch.nn.ModuleDict(dict(zip(PARTS, layers, strict=True))))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        def layers_of(expert: int) -> Iterable[Layer]:
            return self.get_submodule(str(expert)).children()

        return through_experts(x, topk_ids, topk_weights, self.experts, layers_of, self.activation)


def is_silu(activation: object) -> bool:
    return isinstance(activation, SiLUActivation | torch.nn.SiLU)


def joined(linears: Sequence[Any], activation: Layer) -> torch.nn.Module:
    """The fastest layer for each expert's gate, up and down in turn."""
    experts = [linears[first : first + len(PARTS)] for first in range(0, len(linears), len(PARTS))]
    if is_silu(activation) and not any(map(has_hooks, linears)):
        for kind in (Fp8Experts, WeightOnlyExperts):
            if kind.takes(experts):
                return kind.from_layers(experts)
    return LoopedExperts(experts, activation)

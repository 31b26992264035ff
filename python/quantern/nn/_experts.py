"""The base of the layers of experts, which are called as transformers calls its own."""

from typing import Any

import torch
from torch import Tensor

from quantern._calls import gemm_flags
from quantern._gradients import call
from quantern.moe import MOE
from quantern.nn._stored import K_STEP
from quantern.options import Overlap


class Experts(torch.nn.Module):
    """Subclasses give the op's weights and their format."""

    expert_map: Tensor | None
    power_of_two_scales = False

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        shared_experts: int,
        expert_map: Tensor | None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
            if size <= 0 or size % K_STEP:
                raise ValueError(f"{name} is {size}, expected a positive multiple of {K_STEP}")
        if not 0 <= shared_experts < experts:
            raise ValueError(
                f"shared_experts is {shared_experts}, expected fewer than the {experts} experts"
            )
        self.experts = experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.shared_experts = shared_experts
        self.register_buffer("expert_map", expert_map, persistent=False)

    def _weights(self) -> tuple[tuple[Any, ...], list[int]]:
        raise NotImplementedError

    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, overlap: Overlap = Overlap.NONE
    ) -> Tensor:
        weights, format_ = self._weights()
        routing = self._buffers["expert_map"], self.shared_experts
        flags = gemm_flags(overlap, self.power_of_two_scales)
        out: Tensor = call(MOE, x, topk_ids, topk_weights, *weights, *routing, format_, flags)
        return out

    def extra_repr(self) -> str:
        names = ("experts", "hidden_size", "intermediate_size", "shared_experts")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def sizes_of(gate_up: Tensor, down: Tensor) -> tuple[int, int, int]:
    if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
        raise ValueError(
            f"gate_up and down have shapes {list(gate_up.shape)} and {list(down.shape)},"
            " expected [E, 2I, H] and [E, H, I]"
        )
    return down.shape[0], down.shape[1], down.shape[2]

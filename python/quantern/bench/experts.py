"""The expert layers of public models, with new routing for each call."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import quantern
from quantern.bench import in_torch
from quantern.bench.cases import Case
from quantern.bench.timing import Contender
from quantern.nn import Fp8Experts, WeightOnlyExperts


class ExpertSizes(NamedTuple):
    routed: int
    top_k: int
    hidden: int
    intermediate: int
    shared: int = 0


_QWEN3 = ExpertSizes(128, 8, 2048, 768)
_MODELS = {
    "moe_deepseek": ExpertSizes(256, 8, 7168, 256, shared=1),  # V3, split 8 ways.
    "moe_channel": ExpertSizes(64, 6, 2048, 1408),  # DeepSeek-Coder-V2-Lite.
}


def experts_of(case: Case) -> ExpertSizes:
    """The family's model, with the sizes that follow the shape's token count."""
    fields = ("hidden", "intermediate", "routed", "top_k")
    sizes = dict(zip(fields, case.shape[1:], strict=False))
    return _MODELS.get(case.family, _QWEN3)._replace(**sizes)


class ExpertProblem:
    """Two layers take turns. The result is that of the first call, without any quantizing."""

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, model = case.shape[0], experts_of(case)
        hidden, intermediate = model.hidden, model.intermediate
        experts = model.routed + model.shared
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(
            torch.randn, generator=generator, device=device, dtype=torch.bfloat16
        )
        self.x = normal(tokens, hidden)
        gate_up = normal(experts, 2 * intermediate, hidden).div_(hidden**0.5)
        down = normal(experts, hidden, intermediate).div_(intermediate**0.5)
        packed = case.family == "moe_w4a16"
        self.max_error = 0.25 if packed else 0.09
        layer = (
            WeightOnlyExperts.from_weights(gate_up, down, quantern.Awq())
            if packed
            else Fp8Experts.from_weights(
                gate_up, down, per_channel=case.family == "moe_channel", shared_experts=model.shared
            )
        )
        self.layers = layer, copy.deepcopy(layer)

        # Skewed experts are chosen in proportion to 1, 1/2, 1/3, …
        popularity = torch.arange(1.0, model.routed + 1, device=device) ** -(
            case.family == "moe_skewed"
        )
        calls = 24 if tokens < 1024 else 4  # A short burst, which the power limit does not slow.
        choose = functools.partial(
            torch.multinomial, popularity.expand(tokens, -1), model.top_k, generator=generator
        )
        self.routings = [
            (choose().int(), normal(tokens, model.top_k).float().softmax(-1)) for _ in range(calls)
        ]

        ids, weights = self.routings[0]
        shared = torch.arange(model.routed, experts, device=device).expand(tokens, -1)
        self.expected = _through_experts(
            self.x,
            torch.cat([ids, shared], 1),
            F.pad(weights, (0, model.shared), value=1),
            gate_up,
            down,
        )
        busy = sum(len(ids.unique()) for ids, _ in self.routings) / calls + model.shared
        self.bytes = (
            round(sum(buffer.nbytes for buffer in layer.buffers()) * busy / experts)
            + 2 * self.x.nbytes
        )

    def values(self, out: Tensor) -> Tensor:
        return out

    def ours(self, overlap: quantern.Overlap) -> Contender:
        def run(x: Tensor) -> Tensor:
            for call in reversed(range(len(self.routings))):
                out: Tensor = self.layers[call % 2](x, *self.routings[call], overlap)
            return out

        return Contender(run, [self.x], repeats=len(self.routings))

    def peers(self) -> dict[str, Callable[[], Contender]]:
        return {}


def _through_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        values = in_torch.gated(x[tokens] @ gate_up[expert].T, F.silu) @ down[expert].T
        out.index_add_(0, tokens, values * weights[tokens, slots, None])
    return out

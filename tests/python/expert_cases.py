"""Layers of experts, and their contract in float64."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import quantern
from quantern.nn import Fp8Experts, WeightOnlyExperts
from reference import FP8, assert_near, quantize_rows, spread
from scaled_cases import codes
from tensors import activations
from weight_cases import awq_tensors, random_weight

FORMATS = ["block", "channel", "awq"]
# Tokens, top-k and experts, which between them take every kernel and every way to sort and to sum.
BATCHES = [(1, 8, 16), (5, 2, 8), (20, 2, 8), (90, 8, 128), (60, 2, 8), (160, 8, 64), (300, 2, 4)]


@dataclass
class Case:
    layer: torch.nn.Module
    gate_up: torch.Tensor  # The values of the layer's weights.
    down: torch.Tensor
    group: int | None = 0  # Of the activations' scales: None for whole tokens, 0 for no scales.

    def _rounded(self, values, dtype, offset=0):
        """As a GEMM takes its input."""
        values = values.to(dtype)
        if self.group == 0:
            return values.double()
        options = {"power_of_two_scales": self.layer.power_of_two_scales, "offset": offset}
        found, scales = quantize_rows(values, self.group, **options)
        return found.double() * spread(scales, values.shape, (1, self.group or 1), (0, offset))

    def check(self, out, x, ids, weights):
        """A last bit of an intermediate value can flip its code, so the bounds are on root sums of
        squares of an element's terms: within each expert, and over all of them."""
        layer, dtype = self.layer, x.dtype
        out, x, ids, weights = (tensor.flatten(0, -2) for tensor in (out, x, ids.long(), weights))
        routed = layer.experts - layer.shared_experts
        if (places := layer.expert_map) is not None:
            known = (ids >= 0) & (ids < len(places))
            ids = torch.where(known, places[ids * known], -1)
        shared = torch.arange(routed, layer.experts, device=x.device).expand(len(x), -1)
        ids = torch.cat([torch.where(ids < routed, ids, -1), shared], 1)
        weights = F.pad(weights.double(), (0, layer.shared_experts), value=1)

        tokens = self._rounded(x, dtype)
        expected, sizes, joint = (torch.zeros_like(tokens) for _ in range(3))
        for expert in ids[ids >= 0].unique().tolist():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = (
                (tokens[rows] @ self.gate_up[expert].double().T).to(dtype).double().chunk(2, 1)
            )
            hidden = F.silu(gate).to(dtype).double() * up
            hidden = self._rounded(hidden, dtype, getattr(layer, "intermediate_offset", 0))
            down, weight = self.down[expert].double(), weights[rows, slots, None]
            expected.index_add_(0, rows, weight * (hidden @ down.T))
            squares = hidden**2 + hidden.square().mean(1, keepdim=True) / 4
            sizes.index_add_(0, rows, weight.abs() * (squares @ down.T**2).sqrt())
            # An expert that a token names twice repeats its errors, so those weights add up first.
            total = weights.where(ids == expert, 0).abs().sum(1, keepdim=True)[rows]
            terms = squares if self.group == 0 else hidden**2
            joint.index_add_(0, rows, weight.abs() * total * (terms @ down.T**2))
        each, together = (0.03, 0.03) if self.group == 0 else (0.12, 0.16)
        relative = assert_near(out, expected, (each * sizes).minimum(together * joint.sqrt()))
        assert not relative > (0.007 if self.group == 0 else 0.012) or out.numel() < 2000


def _scales(shape, width, device):
    return 0.004 / width**0.5 * 2 ** (2 * torch.rand(shape, device=device))


def fp8_case(layer):
    def values(stored, scales, parts, offsets):
        if layer.per_channel:
            return stored.float() * scales
        pairs = zip(stored.chunk(parts, 1), scales.chunk(parts, 1), strict=True)
        return torch.cat(
            [part.float() * spread(own, part.shape, (128, 128), offsets) for part, own in pairs], 1
        )

    tensors, offset = list(layer.state_dict().values()), layer.intermediate_offset
    gate_up, down = values(*tensors[:2], 2, (offset, 0)), values(*tensors[2:], 1, (0, offset))
    return Case(layer, gate_up, down, None if layer.per_channel else 128)


def random_case(
    kind, experts, device, hidden=272, intermediate=144, weight_options=None, **options
):
    if kind == "awq":
        tensors, values = {}, {"gate": [], "up": [], "down": []}
        for expert in range(experts):
            for name, found in values.items():
                shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
                weight = random_weight(*shape, device, **weight_options or {})
                tensors |= {
                    f"{expert}.{name}_proj.{key}": tensor
                    for key, tensor in awq_tensors(weight).items()
                }
                found.append(weight.values())
        layer = WeightOnlyExperts.from_checkpoint(
            quantern.Awq(weight.group_size), tensors, **options
        )
        gate, up, down = map(torch.stack, values.values())
        return Case(layer, torch.cat([gate, up], 1), down)
    layer = Fp8Experts(
        experts, hidden, intermediate, per_channel=kind == "channel", device=device, **options
    )
    for name, tensor in layer.state_dict().items():
        width = hidden if name.startswith("gate") else intermediate
        tensor.copy_(
            codes(tensor.shape, FP8, device)
            if tensor.dtype == FP8
            else _scales(tensor.shape, width, device)
        )
    return fp8_case(layer)


def random_input(tokens, top_k, experts, device, hidden=272, dtype=torch.bfloat16):
    """x, the ids and the weights."""
    ids = torch.rand(tokens, experts, device=device).argsort()[:, :top_k].int()
    weights = 0.2 + torch.rand(tokens, top_k, device=device)
    return activations(tokens, hidden, device=device, dtype=dtype), ids, weights

"""Prints the microseconds of the same calls in a CUDA graph, eager, and compiled.

The last two are the host's time. Without a GPU there is no graph, and the inputs are empty, so that
the figures are still overhead alone.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import quantern
from quantern import nn
from quantern.bench import in_torch
from quantern.bench.measure import default_device
from quantern.bench.timing import Contender, host_microseconds, microseconds

ROUNDS = 31
EXPERTS, TOP_K, HEADS = 16, 4, 16


def calls(tokens: int, width: int) -> dict[str, Callable[[Tensor], Any]]:
    """Each takes BF16 tokens [tokens, width]."""

    def linear(outputs: int = width) -> torch.nn.Linear:
        return torch.nn.Linear(width, outputs, bias=False, dtype=torch.bfloat16)

    weight, block = torch.ones(width, dtype=torch.bfloat16), nn.Fp8BlockLinear.from_linear(linear())
    gate_up = nn.NormLinear(weight, nn.Fp8BlockLinear.from_linear(linear(2 * width)))
    experts = nn.Fp8Experts.from_weights(
        torch.randn(EXPERTS, 512, width), torch.randn(EXPERTS, width, 256)
    )
    logits = torch.randn(tokens, EXPERTS)
    ids, factors = quantern.route(logits, TOP_K)
    q, cache = torch.randn(tokens, HEADS, 576).bfloat16(), torch.randn(1, 64, 576).bfloat16()
    table = torch.zeros(tokens, 1, dtype=torch.int32)
    lengths = torch.full((tokens,), 64, dtype=torch.int32)
    codes, scales, groups = block.weight, block.weight_scale_inv, quantern.PerGroup()
    return {
        "torch.nn.Linear": linear(),
        "block_fp8_linear": lambda x: quantern.block_fp8_linear(x, codes, scales),
        "Fp8BlockLinear": block,
        "ScaledLinear": nn.ScaledLinear.from_linear(linear()),
        "WeightOnlyLinear": nn.WeightOnlyLinear.from_linear(linear(), quantern.Awq()),
        "rms_norm": lambda x: quantern.rms_norm(x, weight),
        "rms_norm, quantized": lambda x: quantern.rms_norm(x, weight, quantizer=groups),
        "GatedMlp with a norm": nn.GatedMlp(gate_up, block),
        "route": lambda _: quantern.route(logits, TOP_K),
        "Fp8Experts": lambda x: experts(x, ids, factors),
        "mla_decode": lambda _: quantern.mla_decode(q, cache, table, lengths, 0.1),
    }


def on_host(call: Callable[[Tensor], Any], x: Tensor) -> float:
    call(x)
    return statistics.median(host_microseconds(partial(call, x)) for _ in range(ROUNDS))


@torch.no_grad()
def main() -> None:
    device = default_device()
    tokens, width = (1, 4096) if device.type == "cuda" else (0, 128)
    with device:
        x, named = torch.randn(tokens, width).bfloat16(), calls(tokens, width)
    print(f"{'µs':22} {'graph':>8} {'eager':>8} {'compiled':>8}")
    for name, call in named.items():
        # The weights do not rotate, so they come from L2.
        graph = f"{microseconds(Contender(call, [x]), tokens):.1f}" if x.is_cuda else ""
        eager, compiled = on_host(call, x), on_host(in_torch.compiled(call, "quantern"), x)
        print(f"{name:22} {graph:>8} {eager:8.1f} {compiled:8.1f}", flush=True)


if __name__ == "__main__":
    main()

"""The contenders of the weight-only families: Quantern, and what torch offers."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import quantern
from quantern.bench.cases import Case
from quantern.bench.timing import Contender

_INT4 = quantern.CompressedTensors(symmetric=False)
# Tokens are BF16 unless the name ends in fp16. So are scales, but for AWQ and FP8.
_LAYOUTS = {
    "w4a16": _INT4,
    "w4a16_fp16": _INT4,
    "w4a16_fp16_scales": quantern.Awq(),
    "w4a16_group32": replace(_INT4, group_size=32),
    "w4a16_act_order": _INT4,
    "awq_direct": quantern.Awq(),
    "w8a16": quantern.CompressedTensors(8, -1),
    "w8a16_group128": quantern.CompressedTensors(8, 128),
    "fp8a16_channel": quantern.Fp8Channel(),
    "fp8a16_block": quantern.Fp8Block(),
}


class WeightOnlyProblem:
    """Seeded operands for one case, and its result in FP32."""

    # Rounding the weights and the output to BF16 gives at most 0.008.
    max_error: float = 0.01

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, channels, features = case.shape
        generator = torch.Generator(device).manual_seed(0)
        self.direct = case.family == "awq_direct"
        dtype = torch.float16 if self.direct or case.family.endswith("fp16") else torch.bfloat16
        normal = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
        self.x = normal(tokens, features)
        self.layout = _LAYOUTS[case.family]
        self.weight = self.layout.quantize(0.02 * normal(channels, features))
        if case.family.endswith("act_order"):
            g_idx = torch.randperm(features, generator=generator, device=device) // 128
            self.weight = quantern.PackedWeight.from_codes(*self.weight.unpack()[:3], g_idx)
        self.expected = self.x.float() @ self.weight.dequantize(torch.float32).T
        self.bytes = self.weight.data.nbytes + 2 * tokens * (features + channels)

    def values(self, out: Tensor) -> Tensor:
        return out

    def ours(self, overlap: quantern.Overlap) -> Contender:
        if self.direct:
            direct = functools.partial(quantern.awq_linear, self.x, overlap=overlap)
            return Contender(direct, list(self.layout.export(self.weight).values()))

        def run(data: Tensor) -> Tensor:
            return quantern.weight_only_linear(
                self.x, replace(self.weight, data=data), overlap=overlap
            )

        return Contender(run, [self.weight.data])

    def peers(self) -> dict[str, Callable[[], Contender]]:
        run = functools.partial(torch.nn.functional.linear, self.x)
        return {"torch_bf16": lambda: Contender(run, [self.weight.dequantize(self.x.dtype)])}

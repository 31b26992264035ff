"""The contenders of the scaled and unquantized families: Quantern, and what torch offers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import quantern
from quantern.bench import in_torch
from quantern.bench.cases import Case
from quantern.bench.timing import Contender

_FP8 = torch.float8_e4m3fn


class ScaledProblem:
    """Seeded operands for one case, and its result in FP32."""

    # Rounding to BF16 gives at most 0.004, and FP8 sums without promotion about as much.
    max_error: float = 0.01

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, channels, features = case.shape
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=generator, device=device)
        self.x, weight = (
            normal(tokens, features).bfloat16(),
            (0.02 * normal(channels, features)).bfloat16(),
        )
        self.quantizes = case.family.endswith("linear")
        self.input_scale = None
        self.quantized: tuple[Tensor, ...] = ()
        self.weights: tuple[Tensor, ...] = (weight,)
        self.plain_x, self.plain_weight = self.x.float(), weight.float()
        if case.family != "bf16_gemm":
            dtype = torch.int8 if case.family.startswith("int8") else _FP8
            codes, scales = quantern.quantize_channels(self.x, dtype)
            if "static" in case.family:
                self.input_scale = scales = torch.tensor([in_torch.STATIC_SCALE], device=device)
                codes = in_torch.quantize(self.x, "static")[0]
            self.quantized = codes, scales
            self.weights = quantern.quantize_channels(weight, dtype)
            self.plain_x, self.plain_weight = (
                codes.float() * scales for codes, scales in (self.quantized, self.weights)
            )
        self.expected = self.plain_x @ self.plain_weight.T
        source = self.quantized[0] if self.quantized and not self.quantizes else self.x
        self.bytes = source.nbytes + self.weights[0].nbytes + 2 * tokens * channels

    def values(self, out: Tensor) -> Tensor:
        return out

    def ours(self, overlap: quantern.Overlap) -> Contender:
        if not self.quantized:
            run = functools.partial(quantern.linear, self.x)
        elif self.quantizes:
            run = functools.partial(quantern.scaled_linear, self.x, input_scale=self.input_scale)
        else:
            run = functools.partial(quantern.scaled_gemm, *self.quantized)
        return Contender(functools.partial(run, overlap=overlap), self.weights)

    def peers(self) -> dict[str, Callable[[], Contender]]:
        run = functools.partial(torch.nn.functional.linear, self.plain_x.bfloat16())
        peers = {"torch_bf16": lambda: Contender(run, [self.plain_weight.bfloat16()])}
        if self.x.is_cuda and self.weights[0].dtype == _FP8 and not self.quantizes:
            peers["scaled_mm"] = lambda: Contender(self._scaled_mm, self.weights)
        return peers

    def _scaled_mm(self, weight: Tensor, scales: Tensor) -> Tensor:
        a, a_scale = self.quantized
        return torch._scaled_mm(
            a, weight.T, a_scale, scales.T, out_dtype=torch.bfloat16, use_fast_accum=True
        )

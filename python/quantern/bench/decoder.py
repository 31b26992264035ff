"""Qwen3-8B's decoder layers without attention, as plain modules under the torch.compile pass."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import quantern
from quantern.bench import in_torch
from quantern.bench.cases import Case
from quantern.bench.timing import Contender
from quantern.nn import Fp8BlockLinear, FusedSequence, GatedMlp, NormLinear

HIDDEN, QKV, INTERMEDIATE = 4096, 6144, 12288
_LAYERS = 4


class _Stretch(torch.nn.Module):
    """All that lies between one layer's attention and the next one's."""

    def __init__(self, normal: Callable[..., Tensor]) -> None:
        super().__init__()

        def linear(outputs: int, inputs: int) -> Fp8BlockLinear:
            weight = normal(outputs, inputs) / inputs**0.5
            return Fp8BlockLinear.from_quantized(*quantern.quantize_block_fp8(weight))

        self.output = linear(HIDDEN, HIDDEN)
        self.gate_up = linear(2 * INTERMEDIATE, HIDDEN)
        self.down = linear(HIDDEN, INTERMEDIATE)
        self.qkv = linear(QKV, HIDDEN)
        self.mlp_norm = torch.nn.Parameter(1 + normal(HIDDEN) / 8)
        self.attention_norm = torch.nn.Parameter(1 + normal(HIDDEN) / 8)

    def forward(self, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + self.output(qkv[:, :HIDDEN])  # The queries stand in for attention.
        both = self.gate_up(in_torch.rms_norm(residual, self.mlp_norm))
        residual = residual + self.down(in_torch.gated(both, F.silu))
        return self.qkv(in_torch.rms_norm(residual, self.attention_norm)), residual

    def fused(self) -> Callable[..., tuple[Tensor, Tensor]]:
        mlp = GatedMlp(NormLinear(self.mlp_norm, self.gate_up), self.down)
        sequence = FusedSequence(self.output, mlp, NormLinear(self.attention_norm, self.qkv))
        return lambda qkv, residual: sequence(qkv[:, :HIDDEN], residual)


class DecoderProblem:
    """Four layers, which hold far more than the cache, and their result without the pass."""

    # A last bit of a norm flips FP8 codes, and each layer spreads that.
    max_error: float = 0.15

    def __init__(self, case: Case, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        (tokens,) = case.shape
        self.stretches = [_Stretch(normal) for _ in range(_LAYERS)]
        self.operands = [normal(tokens, QKV), normal(tokens, HIDDEN)]
        self.expected = self._through(self.stretches)(*self.operands)[0].float()
        self.bytes = sum(buffer.nbytes for buffer in self.stretches[0].buffers())

    def values(self, out: tuple[Tensor, Tensor]) -> Tensor:
        return out[0]

    def ours(self, overlap: quantern.Overlap) -> Contender:
        """By default each stretch is a graph of its own, as attention would keep them apart."""
        if overlap == quantern.Overlap.NONE:
            return self._stretch_by_stretch("quantern")
        run = in_torch.compiled(self._through(self.stretches), "quantern")
        return Contender(run, self.operands, repeats=_LAYERS)

    def peers(self) -> dict[str, Callable[[], Contender]]:
        """The same layers without the pass, and as the fused layers with no compiler."""
        return {
            "without_pass": lambda: self._stretch_by_stretch("inductor"),
            "fused_layers": self._fused_layers,
        }

    def _stretch_by_stretch(self, backend: str) -> Contender:
        stretch = in_torch.compiled(_Stretch.forward, backend)
        run = self._through([partial(stretch, module) for module in self.stretches])
        return Contender(run, self.operands, repeats=_LAYERS)

    def _fused_layers(self) -> Contender:
        return Contender(
            self._through([module.fused() for module in self.stretches]),
            self.operands,
            repeats=_LAYERS,
        )

    @staticmethod
    def _through(
        stretches: Sequence[Callable[..., tuple[Tensor, Tensor]]],
    ) -> Callable[..., tuple[Tensor, Tensor]]:
        def run(qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            for stretch in stretches:
                qkv, residual = stretch(qkv, residual)
            return qkv, residual

        return run

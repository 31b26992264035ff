"""The contenders of the block-FP8 families: Quantern, what torch offers, and installed peers."""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

import quantern
from quantern._outputs import BLOCK
from quantern.bench import in_torch
from quantern.bench.cases import Case
from quantern.bench.timing import Contender

Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]
Gemm = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class GemmProblem:
    """Seeded operands for one case, and its result in FP32."""

    # Rounding to BF16 gives at most 0.004.
    max_error: float = 0.01

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, channels, features = case.shape
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=generator, device=device)
        self.quantizes = case.family == "block_linear"
        self.x = normal(tokens, features).bfloat16()
        self.a, self.a_scale = quantern.quantize_group_fp8(self.x, scale_layout="column_padded")
        self.weights = quantern.quantize_block_fp8(0.02 * normal(channels, features))
        self.plain_a = in_torch.dequantize(self.a, self.a_scale, 1, BLOCK)
        self.plain_weight = in_torch.dequantize(*self.weights, BLOCK, BLOCK)
        self.expected = self.plain_a @ self.plain_weight.T
        self.bytes = (2 if self.quantizes else 1) * tokens * features + (
            features + 2 * tokens
        ) * channels

    def values(self, out: Tensor) -> Tensor:
        return out

    def ours(self, overlap: quantern.Overlap) -> Contender:
        if self.quantizes:
            run = functools.partial(quantern.block_fp8_linear, self.x, overlap=overlap)
        else:
            run = functools.partial(quantern.block_fp8_gemm, self.a, self.a_scale, overlap=overlap)
        return Contender(run, self.weights)

    def peers(self) -> dict[str, Callable[[], Contender]]:
        """By CSV column. A peer may fail on a shape, so each is built only when its turn comes."""
        peers: dict[str, Callable[[], Contender]] = {"torch_bf16": self._bf16}
        if not self.x.is_cuda:
            return peers
        name = "inductor_scaled_mm" if self.quantizes else "scaled_mm"
        peers[name] = lambda: self._fp8(in_torch.compiled(_quantize_in_torch), _scaled_mm)
        has_vllm = find_spec("vllm") is not None
        if has_vllm:
            peers["vllm_cutlass"] = lambda: self._fp8(_vllm_quantize, _vllm_gemm)
        if find_spec("deep_gemm") is not None:
            quantize = _vllm_quantize if has_vllm else in_torch.compiled(_quantize_in_torch)
            peers["deep_gemm"] = lambda: self._fp8(quantize, _deep_gemm)
        return peers

    def _bf16(self) -> Contender:
        run = functools.partial(torch.nn.functional.linear, self.plain_a.bfloat16())
        return Contender(run, [self.plain_weight.bfloat16()])

    def _fp8(self, quantize: Quantizer, gemm: Gemm) -> Contender:
        # Trying the GEMM first saves compiling a quantizer for a shape that it refuses.
        gemm(self.a, self.a_scale, *self.weights)
        if self.quantizes:
            return Contender(lambda *weights: gemm(*quantize(self.x), *weights), self.weights)
        return Contender(functools.partial(gemm, self.a, self.a_scale), self.weights)


def _quantize_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = in_torch.quantize(x, "group")
    return codes, scales.T.contiguous().T


def _scaled_mm(a: Tensor, a_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, weight.T, a_scale, weight_scale.T, out_dtype=torch.bfloat16)


def _vllm_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    codes, scales = fp8_utils.per_token_group_quant_fp8(
        x, BLOCK, column_major_scales=True, use_ue8m0=False
    )
    return codes, scales


def _vllm_gemm(a: Tensor, a_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    from vllm import _custom_ops

    unpadded = a_scale.T.contiguous().T  # It assumes this layout; usually no copy.
    out: Tensor = _custom_ops.cutlass_scaled_mm(
        a, weight.T, unpadded, weight_scale.T, torch.bfloat16
    )
    return out


def _deep_gemm(a: Tensor, a_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    import deep_gemm

    out = a.new_empty((a.shape[0], weight.shape[0]), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, a_scale), (weight, weight_scale), out)
    return out

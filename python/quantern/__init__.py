"""Kernels for quantized language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantern import nn
from quantern.attention import attention_step
from quantern.block_fp8 import block_fp8_gemm, block_fp8_linear
from quantern.mla import mla_decode, write_mla_cache
from quantern.moe import fp8_moe, grouped_gemm, masked_grouped_gemm, route
from quantern.options import Overlap, is_batch_invariant, set_batch_invariant
from quantern.quantizers import PerGroup, PerTensor, PerToken, Quantizer, Static
from quantern.rows import (
    dequantize,
    gelu_mul,
    hadamard,
    quantize_block_fp8,
    quantize_channels,
    quantize_group_fp8,
    quantize_rows,
    rms_norm,
    silu_mul,
)
from quantern.scaled import linear, scaled_gemm, scaled_linear, weight_sums
from quantern.weight_only.layouts import Awq, CompressedTensors, Fp8Block, Fp8Channel, Gptq, Layout
from quantern.weight_only.ops import awq_linear, weight_only_linear
from quantern.weight_only.packed import PackedWeight
from quantern.weight_only.rounding import quantize_weight

if TYPE_CHECKING:
    from quantern.models.loading import from_pretrained as from_pretrained
    from quantern.models.loading import quantize as quantize


def __getattr__(name: str) -> Any:
    """These need transformers, so they are imported on first use, and not by `import *`."""
    if name not in ("from_pretrained", "quantize"):
        raise AttributeError(f"module 'quantern' has no attribute {name!r}")
    return getattr(import_module("quantern.models.loading"), name)


__all__ = [
    "Awq",
    "CompressedTensors",
    "Fp8Block",
    "Fp8Channel",
    "Gptq",
    "Layout",
    "Overlap",
    "PackedWeight",
    "PerGroup",
    "PerTensor",
    "PerToken",
    "Quantizer",
    "Static",
    "attention_step",
    "awq_linear",
    "block_fp8_gemm",
    "block_fp8_linear",
    "dequantize",
    "fp8_moe",
    "gelu_mul",
    "grouped_gemm",
    "hadamard",
    "is_batch_invariant",
    "linear",
    "masked_grouped_gemm",
    "mla_decode",
    "nn",
    "quantize_block_fp8",
    "quantize_channels",
    "quantize_group_fp8",
    "quantize_rows",
    "quantize_weight",
    "rms_norm",
    "route",
    "scaled_gemm",
    "scaled_linear",
    "set_batch_invariant",
    "silu_mul",
    "weight_only_linear",
    "weight_sums",
    "write_mla_cache",
]

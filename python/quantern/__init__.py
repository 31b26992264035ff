"""Kernels for quantized language models."""

from quantern import nn
from quantern.ops import block_fp8_gemm, block_fp8_linear, quantize_block_fp8, quantize_group_fp8
from quantern.options import Overlap, is_batch_invariant, set_batch_invariant

__all__ = [
    "Overlap",
    "block_fp8_gemm",
    "block_fp8_linear",
    "is_batch_invariant",
    "nn",
    "quantize_block_fp8",
    "quantize_group_fp8",
    "set_batch_invariant",
]

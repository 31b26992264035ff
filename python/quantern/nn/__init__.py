"""Layers for inference."""

from quantern.nn.block_fp8 import Fp8BlockLinear
from quantern.nn.fused import FusedSequence, GatedMlp, NormLinear
from quantern.nn.scaled import ScaledLinear
from quantern.nn.weight_only import WeightOnlyLinear

__all__ = [
    "Fp8BlockLinear",
    "FusedSequence",
    "GatedMlp",
    "NormLinear",
    "ScaledLinear",
    "WeightOnlyLinear",
]

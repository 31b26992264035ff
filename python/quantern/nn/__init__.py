"""Layers for inference."""

from quantern.nn.block_fp8 import Fp8BlockLinear
from quantern.nn.fp8_experts import Fp8Experts
from quantern.nn.fused import FusedSequence, GatedMlp, NormLinear
from quantern.nn.scaled import ScaledLinear
from quantern.nn.weight_only import WeightOnlyLinear
from quantern.nn.weight_only_experts import WeightOnlyExperts

__all__ = [
    "Fp8BlockLinear",
    "Fp8Experts",
    "FusedSequence",
    "GatedMlp",
    "NormLinear",
    "ScaledLinear",
    "WeightOnlyExperts",
    "WeightOnlyLinear",
]

"""Layers for inference."""

from quantern.nn.fused import FusedSequence, GatedMlp, NormLinear
from quantern.nn.linear import Fp8BlockLinear

__all__ = ["Fp8BlockLinear", "FusedSequence", "GatedMlp", "NormLinear"]

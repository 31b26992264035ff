"""The weight-only GEMMs as functions."""

from torch import Tensor

from quantern import _library
from quantern._calls import call_into, gemm_flags
from quantern.options import Overlap
from quantern.weight_only.packed import PackedWeight

# Naming the overload saves its look-up in every eager call.
_linear = _library.ops.weight_only_linear.default, _library.ops.weight_only_linear_out.default
_awq = _library.ops.awq_linear.default, _library.ops.awq_linear_out.default


def weight_only_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """Return `x @ weight.dequantize().T + bias`, in the dtype of `x`."""
    arguments = (x, weight.data, weight.order, bias, *weight.format, gemm_flags(overlap))
    return call_into(out, *_linear, *arguments)


def awq_linear(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int = 128,
    out: Tensor | None = None,
    overlap: Overlap = Overlap.NONE,
) -> Tensor:
    """The same on the tensors of an AutoAWQ checkpoint, for callers that do not repack."""
    arguments = (x, qweight, scales, qzeros, bias, group_size, gemm_flags(overlap))
    return call_into(out, *_awq, *arguments)

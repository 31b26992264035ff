"""Loads torch.ops.quantern, and gives its ops their fake-tensor rules."""

from importlib import resources
from typing import Any

import torch
from torch import Tensor

from quantern import _flags
from quantern._gradients import refuse_traced_gradients
from quantern._outputs import row_op_outputs, rows_like

torch.ops.load_library(str(resources.files("quantern") / "libquantern_torch.so"))
ops = torch.ops.quantern


def _check_one_device(*arguments: object) -> None:
    """A weight left on the meta device lands here too, and must not yield uninitialized output."""
    devices = {str(tensor.device) for tensor in arguments if isinstance(tensor, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, expected one device")


@torch.library.register_fake("quantern::row_op")
def _row_op(
    x: Tensor,
    second: Tensor | None,
    operand: Tensor | None,
    constant: float | None,
    block_size: int | None,
    given: Tensor | None,
    given_zero_points: Tensor | None,
    *options: int,
) -> list[Tensor]:
    _check_one_device(x, second, operand, given, given_zero_points)
    return row_op_outputs(x, second, operand, *options)


@torch.library.register_fake("quantern::row_op_residual")
def _row_op_residual(residual: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _check_one_device(residual, x)
    outputs: list[Tensor] = _row_op(x, *arguments)
    return *outputs, *(x.new_empty(0, dtype=torch.float32) for _ in range(3 - len(outputs)))


@torch.library.register_fake("quantern::dequantize")
def _dequantize(codes: Tensor, scales: Tensor, zero_points: Tensor | None, *options: int) -> Tensor:
    _check_one_device(codes, scales, zero_points)
    return codes.new_empty(codes.shape, dtype=_flags.output_dtype(options[-1]))


def _product(a: Tensor, weight: Tensor, flags: int) -> Tensor:
    channels = weight.shape[1 if flags & _flags.TRANSPOSED_WEIGHT else 0]
    return rows_like(a, channels, _flags.output_dtype(flags))


@torch.library.register_fake("quantern::block_fp8_gemm")
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    n_offset: int,
    k_offset: int,
    flags: int,
) -> Tensor:
    _check_one_device(a, a_scale, weight, weight_scale, bias)
    return _product(a, weight, flags)


@torch.library.register_fake("quantern::block_fp8_linear")
def _linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, *options: int
) -> Tensor:
    _check_one_device(x, weight, weight_scale, bias)
    return rows_like(x, weight.shape[0], x.dtype)


@torch.library.register_fake("quantern::weight_only_linear")
def _weight_only_linear(
    x: Tensor,
    packed: Tensor,
    order: Tensor | None,
    bias: Tensor | None,
    channels: int,
    *options: int,
) -> Tensor:
    _check_one_device(x, packed, order, bias)
    return rows_like(x, channels, x.dtype)


@torch.library.register_fake("quantern::awq_linear")
def _awq_linear(x: Tensor, qweight: Tensor, *arguments: Any) -> Tensor:
    _check_one_device(x, qweight, *arguments)
    return rows_like(x, 8 * qweight.shape[1], x.dtype)


@torch.library.register_fake("quantern::scaled_gemm")
def _scaled_gemm(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor | None, weight: Tensor, *arguments: Any
) -> Tensor:
    _check_one_device(a, a_scale, a_zero_point, weight, *arguments)
    return _product(a, weight, arguments[-1])


@torch.library.register_fake("quantern::scaled_linear")
def _scaled_linear(
    x: Tensor, scale: Tensor | None, zero_point: Tensor | None, weight: Tensor, *arguments: Any
) -> Tensor:
    _check_one_device(x, scale, zero_point, weight, *arguments)
    return rows_like(x, weight.shape[0], x.dtype)


@torch.library.register_fake("quantern::linear")
def _unquantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, flags: int) -> Tensor:
    _check_one_device(x, weight, bias)
    return rows_like(
        x, weight.shape[0], torch.float32 if flags & _flags.FLOAT32_OUTPUT else x.dtype
    )


@torch.library.register_fake("quantern::top_k")
def _top_k(logits: Tensor, bias: Tensor | None, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    _check_one_device(logits, bias)
    return rows_like(logits, top_k, torch.float32), rows_like(logits, top_k, torch.int32)


@torch.library.register_fake("quantern::moe")
def _moe(x: Tensor, *arguments: Any) -> Tensor:
    _check_one_device(x, *arguments)
    return x.new_empty(x.shape)


@torch.library.register_fake("quantern::mla_decode")
def _mla_decode(q_nope: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _check_one_device(q_nope, *arguments)
    return q_nope.new_empty(q_nope.shape), q_nope.new_empty(q_nope.shape[:-1], dtype=torch.float32)


@torch.library.register_fake("quantern::attention_step")
@torch.library.register_fake("quantern::mla_decode_out")
@torch.library.register_fake("quantern::write_mla_cache")
@torch.library.register_fake("quantern::moe_out")
@torch.library.register_fake("quantern::grouped_gemm_out")
@torch.library.register_fake("quantern::scaled_gemm_out")
@torch.library.register_fake("quantern::scaled_linear_out")
@torch.library.register_fake("quantern::linear_out")
@torch.library.register_fake("quantern::pack_weight")
@torch.library.register_fake("quantern::unpack_weight")
@torch.library.register_fake("quantern::dequantize_weight")
@torch.library.register_fake("quantern::weight_only_linear_out")
@torch.library.register_fake("quantern::awq_linear_out")
@torch.library.register_fake("quantern::row_op_out")
@torch.library.register_fake("quantern::block_fp8_gemm_out")
@torch.library.register_fake("quantern::block_fp8_linear_out")
def _into_outputs(*arguments: object) -> None:
    _check_one_device(*arguments)


for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("quantern::") and _name != "quantern::no_gradient":
        refuse_traced_gradients(getattr(ops, _name.removeprefix("quantern::")).default)

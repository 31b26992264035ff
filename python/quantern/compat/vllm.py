"""The functions of `vllm._custom_ops`, with their names, arguments and results."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

import quantern
from quantern import PackedWeight, PerGroup, PerTensor, PerToken, Quantizer, Static, _library
from quantern._calls import gemm_flags, output_flags
from quantern._chain import GEMM, SCALED_GEMM
from quantern._flags import TRANSPOSED_WEIGHT
from quantern._gradients import call
from quantern._outputs import WHOLE, ceil_div
from quantern.weight_only.checks import FLOATS, check_tensor
from quantern.weight_only.packed import FP8, format_of, pack
from quantern.weight_only.words import Packing

__all__ = [
    "allspark_repack_weight",
    "allspark_w8a16_gemm",
    "awq_dequantize",
    "awq_gemm",
    "concat_and_cache_mla",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "dsv3_fused_a_gemm",
    "fused_add_rms_norm",
    "hadacore_transform",
    "per_token_group_quant_fp8",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul_per_block_quant",
    "sm100_cutlass_mla_decode",
]

_PER_TENSOR, _NO_OVERLAP = PerTensor(), quantern.Overlap.NONE
_ONES: dict[tuple[torch.device, torch.dtype], Tensor] = {}


def _one(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Kept, since making it takes longer than the call that needs it."""
    if torch.compiler.is_compiling():
        return torch.ones(1, device=device, dtype=dtype)
    if (one := _ONES.get((device, dtype))) is not None:
        return one
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return torch.ones(1, device=device, dtype=dtype)  # It holds 1 only within that graph.
    # A copy from the host has ended when it returns, so any stream may read the result.
    return _ONES.setdefault((device, dtype), torch.ones(1, device="cpu", dtype=dtype).to(device))


def _per_group(
    size: int, dtype: torch.dtype, columns: bool, padded: bool, **options: Any
) -> Quantizer:
    if not columns:
        return PerGroup(size, dtype, scale_layout="row", **options)
    return PerGroup(size, dtype, scale_layout="column_padded" if padded else "column", **options)


def _with_flat_scales(results: Any) -> tuple[Tensor, Tensor]:
    codes, scales = results
    return codes, scales if scales.dim() == 2 else scales.reshape(-1, scales.shape[-1])


def _static_fp8(x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None) -> Quantizer:
    if group_shape is None and scale.numel() > 1:
        if scale.dim() != 2 or x.shape[0] % scale.shape[0] or x.shape[1] % scale.shape[1]:
            raise ValueError(
                f"scale has shape {list(scale.shape)}, expected one value, a matrix that divides"
                f" {list(x.shape)}, or a group_shape"
            )
        group_shape = x.shape[0] // scale.shape[0], x.shape[1] // scale.shape[1]
    elif group_shape is not None and scale.dim() == 1 and group_shape[0] != WHOLE:
        scale = scale.unsqueeze(1)
    return Static(scale, group_shape=group_shape)


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    if input.dim() != 2:
        raise ValueError(f"input has shape {list(input.shape)}, expected 2 dimensions")
    if scale is not None:
        quantizer = _static_fp8(input, scale, group_shape)
    else:
        quantizer = PerToken(scale_ub=scale_ub) if use_per_token_if_dynamic else _PER_TENSOR
    if output is None and not num_token_padding:
        codes, scales = quantern.quantize_rows(input, quantizer)
        return codes, scales if scale is None else scale

    tokens, width = input.shape
    rows = max(tokens, num_token_padding or 0)
    if output is None:
        output = input.new_empty((rows, width), dtype=FP8)
    elif num_token_padding:
        raise ValueError(f"num_token_padding is {num_token_padding}, expected None with output")
    out = [output]
    if scale is None:
        scale = input.new_empty((rows, 1) if use_per_token_if_dynamic else 1, dtype=torch.float32)
        out.append(scale)
    if rows > tokens:
        out = [tensor[:tokens] if tensor.dim() == 2 else tensor for tensor in out]
    quantern.quantize_rows(input, quantizer, out=tuple(out))
    return output, scale


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    if scale is not None:
        if symmetric != (azp is None):
            raise ValueError(f"symmetric is {symmetric}, expected it to be False just with azp")
        codes = quantern.quantize_rows(input, Static(scale, torch.int8, zero_points=azp))[0]
        return codes, scale, azp
    results = quantern.quantize_rows(input, PerToken(torch.int8, zero_points=not symmetric))
    if input.dim() != 2:
        results = results[0], *(column.view(-1, 1) for column in results[1:])
    return results[0], results[1], None if symmetric else results[2]


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM has this one in `fp8_utils`."""
    if eps != 1e-10:
        raise ValueError(f"eps is {eps}, expected 1e-10, the floor of every scale")
    quantizer = _per_group(
        group_size,
        dtype or FP8,
        column_major_scales,
        tma_aligned_scales,
        power_of_two_scales=bool(use_ue8m0),
    )
    out = None
    if out_q is not None:
        out = out_q, _empty_scales(x, group_size, column_major_scales, tma_aligned_scales)
    codes, scales = quantern.quantize_rows(x, quantizer, out=out)
    return codes, scales


def _empty_scales(x: Tensor, group_size: int, columns: bool, padded: bool) -> Tensor:
    *leading, width = x.shape
    groups = ceil_div(width, group_size)
    if not columns or not leading:
        return x.new_empty((*leading, groups), dtype=torch.float32)
    *batch, rows = leading
    pitch = 4 * ceil_div(rows, 4) if padded else rows
    return x.new_empty((*batch, groups, pitch), dtype=torch.float32).mT.narrow(-2, 0, rows)


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    quantern.rms_norm(input, weight, epsilon, out=out)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    quantern.rms_norm(input, weight, epsilon, residual=residual, out=input)


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    quantizer = PerToken(quant_dtype, scale_ub=scale_ub)
    return _with_flat_scales(
        quantern.rms_norm(input, weight, epsilon, residual=residual, quantizer=quantizer)
    )


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: list[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Tensor, Tensor]:
    if len(group_size) != 2 or group_size[0] != 1:
        raise ValueError(f"group_size is {group_size}, expected [1, 64] or [1, 128]")
    if tma_alignment not in (0, 4):
        raise ValueError(f"tma_alignment is {tma_alignment}, expected 0 or 4")
    padded = is_scale_transposed and tma_alignment == 4
    quantizer = _per_group(
        group_size[1], quant_dtype, is_scale_transposed, padded, scale_ub=scale_ub
    )
    codes, scales = quantern.rms_norm(
        input, weight, epsilon, residual=residual, quantizer=quantizer
    )
    return (codes, scales) if padded else _with_flat_scales((codes, scales))


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    quantizer = _per_group(group_size, quant_dtype, is_scale_transposed, False, scale_ub=scale_ub)
    codes, scales = quantern.silu_mul(input, quantizer=quantizer)
    return codes, scales


def _vector(tensor: Tensor) -> Tensor:
    """vLLM's GEMMs count the values of a vector, whatever its shape."""
    return tensor if tensor.ndim < 2 else tensor.ravel()


def _column(scales: Tensor) -> Tensor:
    return scales.ravel() if scales.ndim > 1 and scales.shape[1] > 1 else scales


def _as_matrix(gemm: Callable[..., Tensor], a: Tensor, *arguments: Any) -> Tensor:
    """Calls `gemm` with the leading dimensions of `a`, and of its scales, as one."""
    flat = (t.flatten(0, -2) if torch.is_tensor(t) and t.ndim > 2 else t for t in (a, *arguments))
    return torch.unflatten(gemm(*flat), 0, a.shape[:-1])


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    if a.ndim > 2:
        return _as_matrix(cutlass_scaled_mm, a, b, scale_a, scale_b, out_dtype, bias)
    bias = None if bias is None else _vector(bias)
    flags = gemm_flags(_NO_OVERLAP) + output_flags(out_dtype, None, None) + TRANSPOSED_WEIGHT
    if scale_a.numel() not in (1, a.shape[0]) or scale_b.numel() not in (1, b.shape[1]):
        product: Tensor = call(GEMM, a, scale_a, b, scale_b, bias, 0, 0, flags)
        return product
    out: Tensor = call(SCALED_GEMM, a, scale_a, None, b, _column(scale_b), None, bias, flags)
    return out


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if a.ndim > 2:
        operands = b, scale_a, scale_b, out_dtype, azp_adj, azp, bias
        return _as_matrix(cutlass_scaled_mm_azp, a, *operands)
    if azp is None:  # The sums are already multiplied by the zero point.
        azp = _one(a.device, torch.int32)
    bias = None if bias is None else _vector(bias)
    flags = gemm_flags(_NO_OVERLAP) + output_flags(out_dtype, None, None) + TRANSPOSED_WEIGHT
    weight = b, _column(scale_b), _vector(azp_adj)
    out: Tensor = call(SCALED_GEMM, a, scale_a, azp, *weight, bias, flags)
    return out


def _awq_group_size(qweight: Tensor, scales: Tensor) -> int:
    if qweight.dim() != 2 or scales.dim() != 2 or not scales.shape[0]:
        raise ValueError(
            f"qweight and scales have shapes {list(qweight.shape)} and {list(scales.shape)},"
            " expected [K, N / 8] and [groups, N]"
        )
    groups = scales.shape[0]
    return WHOLE if groups == 1 else ceil_div(qweight.shape[0], groups)


def awq_dequantize(
    qweight: Tensor, scales: Tensor, zeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Tensor:
    weight = pack(
        qweight.t(),
        check_tensor("scales", scales, FLOATS).t(),
        zeros.t(),
        None,
        width=qweight.shape[0],
        bits=4,
        group_size=_awq_group_size(qweight, scales),
        packing=Packing.AWQ,
        zero_packing=Packing.AWQ,
    )
    out = scales.new_empty(weight.shape[::-1])
    _library.ops.dequantize_weight.default(out.t(), weight.data, None, *weight.format)
    return out


def awq_gemm(
    input: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int
) -> Tensor:
    group_size = _awq_group_size(qweight, scales)
    return quantern.awq_linear(input, qweight, scales, qzeros, group_size=group_size)


def allspark_repack_weight(
    qweight: Tensor, scale: Tensor, zero_point: Tensor | None = None, has_zp: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The first result holds the scales and zero points too, in a private layout."""
    check_tensor("scale", scale, FLOATS)
    unsigned = None
    if has_zp:
        if zero_point is None:
            raise ValueError("zero_point is None, expected [1, N] with has_zp")
        shifted = zero_point.t().float() + 128
        unsigned = shifted.clamp(0, 255).to(torch.uint8)
        if (wrong := shifted[unsigned != shifted]).numel():
            raise ValueError(
                f"zero_point holds {float(wrong[0]) - 128}, expected integers from -128 to 127"
            )
    weight = pack(
        qweight.t(), scale.t(), unsigned, None, width=qweight.shape[0], bits=8, group_size=WHOLE
    )
    return weight.data, scale, zero_point if has_zp else None


def allspark_w8a16_gemm(
    a: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    n: int,
    group_size: int,
    sm_count: int,
    sm_version: int,
    CUBLAS_M_THRESHOLD: int,
    has_zp: bool,
    n32k16_reorder: bool,
) -> Tensor:
    if group_size != WHOLE:
        raise ValueError(f"group_size is {group_size}, expected -1")
    if not n32k16_reorder:
        raise ValueError("n32k16_reorder is False, expected a weight from allspark_repack_weight")
    format_ = format_of((n, a.shape[-1]), "int8", WHOLE, b_scales.dtype, has_zp)
    return quantern.weight_only_linear(a, PackedWeight(b_qweight, None, format_))


def dsv3_fused_a_gemm(
    output: Tensor, mat_a: Tensor, mat_b: Tensor, enable_pdl: bool = False
) -> None:
    quantern.linear(mat_a, mat_b.t(), out=output)


def hadacore_transform(x: Tensor, inplace: bool = True) -> Tensor:
    return cast(Tensor, quantern.hadamard(x, out=x if inplace else None))


def sm100_cutlass_mla_decode(
    out: Tensor,
    lse: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    scale: float,
    num_kv_splits: int,
) -> Tensor:
    """`out` and `lse` may have more heads than the queries, and `lse` may be empty."""
    cache_scale = None
    if kv_c_and_k_pe_cache.dtype == FP8:
        cache_scale = _one(out.device, torch.float32)
        q_nope, q_pe = q_nope.to(out.dtype), q_pe.to(out.dtype)
    operands = (q_nope, q_pe), kv_c_and_k_pe_cache, page_table, seq_lens, scale
    if out.shape == q_nope.shape:
        sums = lse if lse.numel() else out.new_empty(out.shape[:-1], dtype=torch.float32)
        quantern.mla_decode(*operands, cache_scale=cache_scale, out=(out, sums))
        return out

    batch, heads, width = q_nope.shape
    if out.dim() != 3 or (len(out), out.shape[2]) != (batch, width) or out.shape[1] < heads:
        raise ValueError(
            f"out has shape {list(out.shape)}, expected [{batch}, {heads} or more, {width}]"
        )
    if lse.numel() and lse.shape != out.shape[:2]:
        raise ValueError(f"lse has shape {list(lse.shape)}, expected {list(out.shape[:2])} or [0]")
    attended, sums = quantern.mla_decode(*operands, cache_scale=cache_scale)
    out[:, :heads] = attended
    if lse.numel():
        lse[:, :heads] = sums
    return out


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """There may be fewer slots than tokens, which CUDA graphs pad."""
    cache_scale = None
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        kv_cache = kv_cache.view(FP8)
        cache_scale = _one(kv_cache.device, torch.float32) if skip_scale else scale
    elif kv_cache_dtype not in ("auto", "bfloat16", "float16"):
        raise ValueError(
            f"kv_cache_dtype is {kv_cache_dtype!r}, expected auto, bfloat16, float16, fp8 or"
            " fp8_e4m3"
        )
    if kv_c.shape[0] > (tokens := slot_mapping.numel()):
        kv_c, k_pe = kv_c[:tokens], k_pe[:tokens]
    quantern.write_mla_cache(kv_cache, kv_c, k_pe, slot_mapping, cache_scale=cache_scale)

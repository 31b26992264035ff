"""Prints the host time that each adapter adds to the native call, whose arguments are ready."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

import quantern
from quantern.bench.timing import host_microseconds
from quantern.compat import deep_gemm, flash_mla, vllm

Call = Callable[[], object]
BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
TOKENS, WIDTH, ROUNDS = 4, 256, 101


def row_ops() -> dict[str, tuple[Call, Call]]:
    x, residual, out = torch.randn(3, TOKENS, WIDTH, dtype=BF16)
    weight, scale = torch.ones(WIDTH, dtype=BF16), torch.ones(1)
    tokens, groups = quantern.PerToken(), quantern.PerGroup(128)
    quantize, norm = partial(quantern.quantize_rows, x), partial(quantern.rms_norm, x, weight, 1e-6)
    return {
        "scaled_fp8_quant": (
            partial(vllm.scaled_fp8_quant, x, use_per_token_if_dynamic=True),
            partial(quantize, tokens),
        ),
        "scaled_fp8_quant, static": (
            partial(vllm.scaled_fp8_quant, x, scale),
            partial(quantize, quantern.Static(scale)),
        ),
        "scaled_int8_quant": (
            partial(vllm.scaled_int8_quant, x),
            partial(quantize, quantern.PerToken(INT8)),
        ),
        "per_token_group_quant_fp8": (
            partial(vllm.per_token_group_quant_fp8, x, 128, column_major_scales=True),
            partial(quantize, groups),
        ),
        "rms_norm": (partial(vllm.rms_norm, out, x, weight, 1e-6), partial(norm, out=out)),
        "fused_add_rms_norm": (
            partial(vllm.fused_add_rms_norm, x, residual, weight, 1e-6),
            partial(norm, residual=residual, out=x),
        ),
        "rms_norm_dynamic_per_token_quant": (
            partial(vllm.rms_norm_dynamic_per_token_quant, x, weight, 1e-6, FP8),
            partial(norm, quantizer=tokens),
        ),
        "rms_norm_per_block_quant": (
            partial(
                vllm.rms_norm_per_block_quant, x, weight, 1e-6, FP8, [1, 128], None, None, True
            ),
            partial(norm, quantizer=groups),
        ),
        "silu_and_mul_per_block_quant": (
            partial(vllm.silu_and_mul_per_block_quant, x, 128, FP8, None, True),
            partial(quantern.silu_mul, x, quantizer=groups),
        ),
        "hadacore_transform": (
            partial(vllm.hadacore_transform, x),
            partial(quantern.hadamard, x, out=x),
        ),
    }


def scaled_gemms() -> dict[str, tuple[Call, Call]]:
    x, out = torch.randn(2, TOKENS, WIDTH, dtype=BF16)
    weight = torch.randn(WIDTH, WIDTH, dtype=BF16)
    a, b = quantern.quantize_group_fp8(x), quantern.quantize_block_fp8(weight)
    codes, scales, azp = quantern.quantize_rows(x, quantern.PerToken(INT8, zero_points=True))
    channels = quantern.quantize_channels(weight, INT8)
    sums = quantern.weight_sums(channels[0])
    scaled = partial(quantern.scaled_gemm, codes, scales, *channels)
    operands = codes, channels[0].T, scales, channels[1], BF16
    experts, batched = (b[0][None], b[1][None]), (a[0][None], a[1][None])
    ids, counts = torch.zeros(TOKENS, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    return {
        "cutlass_scaled_mm": (partial(vllm.cutlass_scaled_mm, *operands), scaled),
        "cutlass_scaled_mm, blocks": (
            partial(vllm.cutlass_scaled_mm, a[0], b[0].T, a[1], b[1].T, BF16),
            partial(quantern.block_fp8_gemm, *a, *b),
        ),
        "cutlass_scaled_mm_azp": (
            partial(vllm.cutlass_scaled_mm_azp, *operands, sums[None], azp),
            partial(scaled, a_zero_point=azp, weight_sums=sums),
        ),
        "dsv3_fused_a_gemm": (
            partial(vllm.dsv3_fused_a_gemm, out, x, weight.T),
            partial(quantern.linear, x, weight, out=out),
        ),
        "fp8_gemm_nt": (
            partial(deep_gemm.fp8_gemm_nt, a, b, out),
            partial(quantern.block_fp8_gemm, *a, *b, out=out),
        ),
        "m_grouped_fp8_gemm_nt_contiguous": (
            partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, experts, out, ids),
            partial(quantern.grouped_gemm, *a, *experts, ids, out=out),
        ),
        "m_grouped_fp8_gemm_nt_masked": (
            partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, batched, experts, out[None], counts, 1),
            partial(quantern.masked_grouped_gemm, *batched, *experts, counts, out=out[None]),
        ),
    }


def weight_only() -> dict[str, tuple[Call, Call]]:
    x, layout = torch.randn(TOKENS, WIDTH, dtype=torch.float16), quantern.Awq()
    awq = layout.export(layout.quantize(torch.randn(WIDTH, WIDTH)))
    stored = awq["qweight"], awq["scales"], awq["qzeros"]
    codes, scales = torch.ones(WIDTH, WIDTH, dtype=torch.uint8), torch.ones(1, WIDTH).half()
    pack = partial(quantern.PackedWeight.from_codes, codes.T, scales.T, bits=8, group_size=-1)
    repack = partial(vllm.allspark_repack_weight, codes, scales)
    return {
        "awq_dequantize": (
            partial(vllm.awq_dequantize, *stored, 0, 0, 0),
            lambda: layout.pack(awq).dequantize(),
        ),
        "awq_gemm": (
            partial(vllm.awq_gemm, x, *stored, 8),
            partial(quantern.awq_linear, x, *stored),
        ),
        "allspark_repack_weight": (repack, pack),
        "allspark_w8a16_gemm": (
            partial(vllm.allspark_w8a16_gemm, x, *repack(), WIDTH, -1, 0, 0, 0, False, True),
            partial(quantern.weight_only_linear, x, pack()),
        ),
    }


def attention() -> dict[str, tuple[Call, Call]]:
    q, cache = torch.randn(1, 1, 1, 576, dtype=BF16), torch.zeros(1, 64, 576, dtype=BF16)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    pair, entry = (q[0, ..., :512], q[0, ..., 512:]), (q[0, 0, :, :512], q[0, 0, :, 512:])
    out, slots = (torch.empty(1, 1, 512, dtype=BF16), torch.empty(1, 1)), torch.arange(1)
    return {
        "sm100_cutlass_mla_decode": (
            partial(vllm.sm100_cutlass_mla_decode, *out, *pair, cache, lengths, table, q, 0.1, 1),
            partial(quantern.mla_decode, pair, cache, table, lengths, 0.1, out=out),
        ),
        "concat_and_cache_mla": (
            partial(vllm.concat_and_cache_mla, *entry, cache, slots, "auto", q),
            partial(quantern.write_mla_cache, cache, *entry, slots),
        ),
        "flash_mla_with_kvcache": (
            partial(
                flash_mla.flash_mla_with_kvcache, q, cache[:, :, None], table, lengths, 512, None
            ),
            partial(quantern.mla_decode, q, cache, table, lengths, 0.1),
        ),
    }


def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        pairs = row_ops() | scaled_gemms() | weight_only() | attention()
    print(f"{'µs':34} native  added")
    for name, (adapter, native) in pairs.items():
        rounds = [(host_microseconds(adapter), host_microseconds(native)) for _ in range(ROUNDS)]
        base = statistics.median(second for _, second in rounds)
        added = statistics.median(first - second for first, second in rounds)
        print(f"{name:34} {base:6.1f} {added:6.1f}")


if __name__ == "__main__":
    main()

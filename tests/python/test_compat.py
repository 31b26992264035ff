"""The adapters against float64. tests/vllm compares their signatures with vLLM's."""

import subprocess
import sys

import pytest
import torch

import prologue_reference
import reference
from mla_cases import SCALE, make_batch
from quantern.compat import deep_gemm, flash_mla
from quantern.compat import vllm as ops
from reference import FP8
from scaled_cases import random_gemm
from tensors import Guarded, activations, assert_same_bits, refuses, weights
from weight_cases import assert_product, awq_tensors, random_weight

BF16 = torch.bfloat16
# Whether they are transposed and aligned, and the strides of [5, 4] scales.
SCALE_LAYOUTS = [(False, False, (4, 1)), (True, False, (1, 5)), (True, True, (1, 8))]


def test_the_adapters_import_none_of_their_models():
    program = (
        "import sys, quantern.compat.vllm, quantern.compat.deep_gemm, quantern.compat.flash_mla\n"
        "assert not {'vllm', 'deep_gemm', 'flash_mla'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("options", [{}, {"num_token_padding": 17}, {"num_token_padding": 2}])
@pytest.mark.parametrize("per_token", [False, True])
def test_dynamic_fp8(device, per_token, options):
    x, cap = activations(5, 192, device=device), torch.tensor([3.0], device=device)
    codes, scales = ops.scaled_fp8_quant(
        x, scale_ub=cap, use_per_token_if_dynamic=per_token, **options
    )
    rows = max(5, options.get("num_token_padding", 0))
    assert (codes.shape, scales.shape) == ((rows, 192), (rows, 1) if per_token else (1,))
    expected = (
        reference.quantize_rows(x, scale_ub=cap) if per_token else reference.quantize_tensor(x)
    )
    assert_same_bits((codes[:5], scales[:5]), expected)


@pytest.mark.parametrize(
    ("shape", "group_shape", "block"),
    [
        ((), None, (128, 128)),
        ((1,), (-1, -1), (128, 128)),
        ((128,), (-1, 1), (128, 1)),
        ((128,), (1, -1), (1, 128)),
        ((128, 2), None, (1, 64)),
        ((2, 4), (64, 32), (64, 32)),
    ],
)
def test_static_fp8(device, shape, group_shape, block):
    x, scale = activations(128, 128, device=device), 0.02 + torch.rand(shape, device=device)
    spread = reference.spread(scale.view(128 // block[0], 128 // block[1]), x.shape, block)
    for output in (None, torch.empty_like(x, dtype=FP8)):
        codes, returned = ops.scaled_fp8_quant(x, scale, output=output, group_shape=group_shape)
        assert returned is scale
        assert output is None or codes is output
        assert_same_bits(codes, reference.encode(x, spread))


def test_zeros_get_a_positive_scale_and_nan_is_not_hidden(device):
    x = torch.zeros(2, 128, device=device, dtype=BF16)
    codes, scale = ops.scaled_fp8_quant(x)
    assert scale > 0
    assert not codes.float().any()
    x[1, 3] = torch.nan
    _, scales = ops.per_token_group_quant_fp8(x, 128)
    assert scales.isnan().flatten().tolist() == [False, True]


@pytest.mark.parametrize("shape", [(5, 96), (2, 3, 96)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int8(device, shape, symmetric):
    x = activations(*shape, device=device)
    codes, scales, azp = ops.scaled_int8_quant(x, symmetric=symmetric)
    expected = reference.quantize_rows(x.view(-1, 96), None, torch.int8, not symmetric)
    assert codes.shape == shape
    assert (azp is None) == symmetric
    assert_same_bits((codes.view(-1, 96), scales, azp)[: len(expected)], expected)

    scale = torch.tensor([0.05], device=device)
    azp = None if symmetric else torch.tensor([-9], dtype=torch.int32, device=device)
    codes, *given = ops.scaled_int8_quant(x, scale, azp, symmetric)
    assert given == [scale, azp]
    assert_same_bits(codes, reference.encode(x, scale, torch.int8, 0 if symmetric else azp))


@pytest.mark.parametrize(("transposed", "aligned", "strides"), SCALE_LAYOUTS)
@pytest.mark.parametrize("use_ue8m0", [None, True])
def test_groups(device, transposed, aligned, strides, use_ue8m0):
    x = activations(5, 512, device=device)
    for out_q in (None, torch.empty_like(x, dtype=FP8)):
        results = ops.per_token_group_quant_fp8(
            x, 128, 1e-10, None, transposed, aligned, out_q, use_ue8m0
        )
        assert out_q is None or results[0] is out_q
        assert results[1].stride() == strides
        assert_same_bits(results, reference.quantize_groups(x, 128, bool(use_ue8m0)))


def _normalized(x, weight):
    out = torch.empty_like(x)
    assert ops.rms_norm(out, x, weight, 1e-5) is None
    prologue_reference.assert_within(out, *prologue_reference.rms_norm(x, weight, 1e-5))
    return out


@pytest.mark.parametrize("has_weight", [True, False])
def test_norms(device, dtype, has_weight):
    x, residual = activations(2, 5, 256, device=device, dtype=dtype)
    weight = activations(256, device=device, dtype=dtype) if has_weight else None
    total = x + residual
    ops.fused_add_rms_norm(x, residual, weight, 1e-5)
    assert_same_bits((x, residual), (_normalized(total, weight), total))


@pytest.mark.parametrize("code", [FP8, torch.int8])
def test_a_norm_quantized_per_token(device, code):
    x, residual = activations(2, 2, 3, 256, device=device)
    weight, total = activations(256, device=device), x + residual
    codes, scales = ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, code, None, residual)
    expected = reference.quantize_rows(_normalized(total, weight), None, code)
    assert_same_bits((codes, scales, residual), (expected[0], expected[1].view(6, 1), total))


@pytest.mark.parametrize(("transposed", "aligned", "strides"), SCALE_LAYOUTS)
def test_a_norm_quantized_in_groups(device, transposed, aligned, strides):
    x, weight = activations(5, 256, device=device), activations(256, device=device)
    cap = torch.tensor([4.0], device=device)
    results = ops.rms_norm_per_block_quant(
        x, weight, 1e-5, FP8, [1, 64], cap, None, transposed, 4 * aligned
    )
    assert results[1].stride() == strides
    assert_same_bits(results, reference.quantize_rows(_normalized(x, weight), 64, scale_ub=cap))


@pytest.mark.parametrize(("transposed", "aligned", "strides"), SCALE_LAYOUTS[:2])
def test_silu_quantized_in_groups(device, transposed, aligned, strides):
    x = activations(5, 1024, device=device)
    codes, scales = ops.silu_and_mul_per_block_quant(x, 128, FP8, None, transposed)
    assert scales.stride() == strides
    expected, bound = prologue_reference.gated(x, "silu")
    scales = reference.spread(scales.double(), codes.shape, (1, 128))
    rounding = (expected.abs() + bound) / 16 + scales / 1024
    prologue_reference.assert_within(codes.double() * scales, expected, bound + rounding)


@pytest.mark.parametrize("code", [FP8, torch.int8])
@pytest.mark.parametrize("scaled", ["tensor", "column", "row"])
def test_scaled_mm(device, dtype, code, scaled):
    each = scaled != "tensor"
    gemm = random_gemm(6, 48, 160, device, code, per_token=each, per_channel=each)
    scale_b = gemm.weight_scale.T if scaled == "row" else gemm.weight_scale
    bias = torch.randn(48, device=device, dtype=dtype)
    out = ops.cutlass_scaled_mm(gemm.a, gemm.weight.T, gemm.a_scale, scale_b, dtype, bias)
    gemm.check(out, bias)
    batched = gemm.a.view(2, 3, 160), gemm.weight.T, gemm.a_scale, scale_b, dtype, bias[None]
    assert_same_bits(ops.cutlass_scaled_mm(*batched), out.view(2, 3, 48))


@pytest.mark.parametrize(
    ("tokens", "channels", "width"), [(5, 576, 384), (1, 256, 128), (0, 256, 256)]
)
def test_scaled_mm_with_block_scales(device, tokens, channels, width):
    a, a_scale = reference.quantize_groups(activations(tokens, width, device=device))
    weight, scales = weights(channels, width, device)
    out = ops.cutlass_scaled_mm(a, weight.T, a_scale, scales.T, BF16)
    reference.assert_gemm(out, a, a_scale, weight, scales)


@pytest.mark.parametrize("per_token", [True, False])
def test_scaled_mm_with_zero_points(device, per_token):
    gemm = random_gemm(6, 48, 160, device, torch.int8, per_token, zero_points=True)
    sums = gemm.weight.sum(1, dtype=torch.int32)[None]
    zero_points = (sums, gemm.a_zero_point) if per_token else (sums * gemm.a_zero_point, None)
    operands = gemm.weight.T, gemm.a_scale, gemm.weight_scale, BF16, *zero_points
    out = ops.cutlass_scaled_mm_azp(gemm.a, *operands)
    gemm.check(out)
    assert_same_bits(
        ops.cutlass_scaled_mm_azp(gemm.a.view(2, 3, -1), *operands), out.view(2, 3, -1)
    )


@pytest.mark.parametrize(
    ("channels", "width", "group"), [(72, 256, 32), (64, 384, -1), (8, 10944, 128)]
)
def test_awq(device, channels, width, group):
    weight = random_weight(channels, width, device, group_size=group)
    tensors = awq_tensors(weight).values()
    values = ops.awq_dequantize(*tensors, 0, 0, 0)
    assert values.is_contiguous()
    assert_same_bits(values, weight.values().T.half())
    x = activations(5, width, device=device, dtype=torch.float16)
    assert_product(ops.awq_gemm(x, *tensors, 8), x, weight.values())


@pytest.mark.parametrize("has_zp", [False, True])
def test_allspark(device, dtype, has_zp):
    weight = random_weight(80, 272, device, "int8", -1, has_zp, scale_dtype=dtype)
    zero_point = weight.zero_points.T.to(dtype) - 128 if has_zp else None
    repacked = ops.allspark_repack_weight(
        weight.codes.T.contiguous(), weight.scales.T, zero_point, has_zp
    )
    x = activations(2, 3, 272, device=device, dtype=dtype)
    out = ops.allspark_w8a16_gemm(x, *repacked, 80, -1, 132, 90, 1024, has_zp, True)
    assert_product(out, x, weight.values())


@pytest.mark.parametrize("tokens", [1, 17])
def test_fused_a(device, tokens):
    x, weight = activations(tokens, 448, device=device), activations(2112, 448, device=device)
    out = x.new_empty(tokens, 2112)
    ops.dsv3_fused_a_gemm(out, x, weight.T)
    reference.assert_near_product(out, x, weight, None, 2**-19)


def test_hadamard(device, dtype):
    x = activations(3, 32, device=device, dtype=dtype)
    before = x.clone()
    out = ops.hadacore_transform(x, inplace=False)
    assert_same_bits(x, before)
    prologue_reference.assert_within(out, *prologue_reference.hadamard(x, 32))
    assert ops.hadacore_transform(x) is x
    assert_same_bits(x, out)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("fp8", [False, True])
def test_cutlass_mla(device, heads, fp8):
    batch = make_batch([0, 13, 200], device, page_size=128, fp8=fp8)
    if fp8:
        batch.cache.copy_(batch.cache.float() * batch.cache_scale)
        batch.cache_scale.fill_(1)
        batch.q.copy_(batch.q.to(FP8))
    q = batch.q[:, 0].to(batch.cache.dtype).split([512, 64], -1)
    operands = *q, batch.cache, batch.lengths, batch.table, torch.empty(0), SCALE, 1
    out, again = torch.empty(2, 3, heads, 512, device=device, dtype=BF16)
    lse = torch.empty(3, heads, device=device)
    assert ops.sm100_cutlass_mla_decode(out, lse, *operands) is out
    batch.assert_right(out[:, None, :16], lse[:, None, :16])
    ops.sm100_cutlass_mla_decode(again, torch.Tensor(), *operands)
    assert_same_bits(again[:, :16], out[:, :16])


@pytest.mark.parametrize(("kind", "skip_scale"), [("auto", False), ("fp8", False), ("fp8", True)])
def test_the_mla_cache(device, kind, skip_scale):
    entries, scale = activations(4, 576, device=device), torch.tensor(0.03, device=device)
    cache = torch.zeros(2, 16, 576, device=device, dtype=BF16 if kind == "auto" else torch.uint8)
    expected, stored = cache.clone().view(32, 576), entries
    if kind == "fp8":
        stored = reference.encode(entries, scale ** (not skip_scale)).view(torch.uint8)
    expected[[21, 3]] = stored[[0, 2]]
    slots = torch.tensor([21, -1, 3], device=device)
    ops.concat_and_cache_mla(*entries.split([512, 64], 1), cache, slots, kind, scale, skip_scale)
    assert_same_bits(cache.view(32, 576), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_mla(device, causal):
    batch = make_batch([2, 70, 300], device, tokens=2)
    batch = type(batch)(batch.q, batch.cache, batch.table, batch.lengths, causal=causal)
    metadata = flash_mla.get_mla_metadata(batch.lengths, 32, 1)
    operands = batch.cache[:, :, None], batch.table, batch.lengths, 512, *metadata
    out, lse = flash_mla.flash_mla_with_kvcache(batch.q, *operands, SCALE, causal)
    batch.assert_right(out, lse.transpose(1, 2))
    assert_same_bits(
        flash_mla.flash_mla_with_kvcache(batch.q, *operands),
        flash_mla.flash_mla_with_kvcache(batch.q, *operands, 576**-0.5),
    )


def test_deep_gemm(device):
    a = reference.quantize_groups(activations(2, 128, 256, device=device))
    experts = [weights(136, 256, device) for _ in range(2)]
    b = tuple(map(torch.stack, zip(*experts, strict=True)))
    counts = [5, 128]

    def check(d):
        for expert, count in enumerate(counts):
            rows = (tensor[expert, :count] for tensor in (d, *a))
            reference.assert_gemm(*rows, *experts[expert])
        assert d[0, 5:].isnan().all()

    dense, contiguous, masked = torch.full((3, 2, 128, 136), torch.nan, device=device, dtype=BF16)
    for expert, count in enumerate(counts):
        operand = a[0][expert, :count], a[1][expert, :count]
        deep_gemm.fp8_gemm_nt(operand, experts[expert], dense[expert, :count])
    check(dense)
    ids = torch.tensor([0] * 5 + [-1] * 123 + [1] * 128, dtype=torch.int32, device=device)
    flat = a[0].flatten(0, 1), a[1].flatten(0, 1)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(flat, b, contiguous.flatten(0, 1), ids)
    check(contiguous)
    masked_m = torch.tensor(counts, dtype=torch.int32, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, masked, masked_m, 64, disable_ue8m0_cast=True)
    check(masked)


def test_adapters_compile(device):
    gemm = random_gemm(6, 48, 160, device, torch.int8, per_token=False, zero_points=True)
    sums = gemm.weight.sum(1, dtype=torch.int32) * gemm.a_zero_point

    def layer(x):
        codes, scale, _ = ops.scaled_int8_quant(x, gemm.a_scale, gemm.a_zero_point, False)
        out = ops.cutlass_scaled_mm_azp(codes, gemm.weight.T, scale, gemm.weight_scale, BF16, sums)
        return ops.scaled_fp8_quant(out, use_per_token_if_dynamic=True)

    x = activations(6, 160, device=device) / 50
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_what_is_not_supported_is_refused():
    x, one = activations(4, 128, device="cpu"), torch.ones(1)
    out = Guarded((4, 128), FP8, "cpu")
    batch, pair = make_batch([3], "cpu"), (x, x)
    paged = batch.q, batch.cache[:, :, None], batch.table, batch.lengths
    cutlass = (
        *batch.q[:, 0].split([512, 64], -1),
        batch.cache,
        batch.lengths,
        batch.table,
        one,
        1,
        1,
    )
    codes = torch.zeros(16, 1, dtype=torch.uint8)
    for message, call in {
        "input has shape [1, 4, 128], expected 2": lambda: ops.scaled_fp8_quant(x[None]),
        "scale has shape [128], expected one": lambda: ops.scaled_fp8_quant(x, one.expand(128)),
        "num_token_padding is 8": lambda: ops.scaled_fp8_quant(x, one, 8, output=out.tensor),
        "symmetric is False": lambda: ops.scaled_int8_quant(x, one, None, False),
        "eps is 0.0001": lambda: ops.per_token_group_quant_fp8(x, 128, 1e-4, out_q=out.tensor),
        "group_size is [2, 64]": lambda: ops.rms_norm_per_block_quant(x, x[0], 1, FP8, [2, 64]),
        "zero_point holds 0.5": lambda: ops.allspark_repack_weight(
            codes, one[None], one[None] / 2, True
        ),
        "kv_cache_dtype is 'fp8_ds_mla'": lambda: ops.concat_and_cache_mla(
            x, x, x, x, "fp8_ds_mla", one
        ),
        "out has shape [4, 128]": lambda: ops.sm100_cutlass_mla_decode(out.tensor, one, *cutlass),
        "scale has dtype torch.uint8": lambda: ops.allspark_repack_weight(codes, codes[:1]),
        "c is given": lambda: deep_gemm.fp8_gemm_nt(pair, pair, x, x),
        "recipe is (1, 1, 128)": lambda: deep_gemm.fp8_gemm_nt(pair, pair, x, None, (1, 1, 128)),
        "head_dim_v is 128": lambda: flash_mla.flash_mla_with_kvcache(*paged, 128, None),
        "indices is set": lambda: flash_mla.flash_mla_with_kvcache(*paged, 512, None, indices=x),
    }.items():
        with refuses(message):
            call()
    out.assert_unwritten()

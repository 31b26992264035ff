"""A random call of each op: any shape, stride, offset and dtype, and special values.

Operands and references are made on the CPU, so that many processes can share one GPU.
"""

import copy
import math
from dataclasses import replace

import torch

import expert_cases
import mla_cases
import prologue_reference
import quantern
import reference
import scaled_cases
import weight_cases
from attention_cases import attention_case, check_attention
from routing_cases import assert_routing
from row_cases import DYNAMIC, QUANTIZERS, largest_hadamard_block, quantizer_case
from tensors import Guarded, activations, assert_same_bits, bits, weights

NARROW = [torch.bfloat16, torch.float16]


class Draw:
    def __init__(self, random, device):
        self.random, self.device, self._guarded = random, device, []
        self.choice = random.choice

    def size(self, most, least=1):
        """Evenly over the magnitudes, and often next to a power of two."""
        size = round(2 ** self.random.uniform(0, math.log2(most + 1))) - 1
        if self.chance(0.3):
            size = 2 ** size.bit_length() + self.choice([-1, 0, 1])
        return min(max(size, least), most)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def output(self, shape, dtype, aligned=False):
        """Poisoned and guarded. `aligned` rows are dense and start at multiples of 16 bytes."""
        shape, unit = tuple(shape), 16 // dtype.itemsize
        gap = self.choice([0, unit] if aligned else [0, 0, unit, 3])
        order = list(range(len(shape)))
        if len(shape) == 2 and not aligned and self.chance(0.15):
            order.reverse()
        strides, step = [0] * len(shape), 1
        for place, dim in enumerate(reversed(order)):
            strides[dim] = step
            step *= max(shape[dim], 1) + (gap if place == 0 else 0)
        offset = 0 if aligned else self.choice([0, 0, 0, 1, 3])
        self._guarded.append(Guarded(shape, dtype, self.device, strides, offset))
        return self._guarded[-1].tensor

    def put(self, tensor, aligned=False):
        return (
            None
            if tensor is None
            else self.output(tensor.shape, tensor.dtype, aligned).copy_(tensor)
        )

    def rows(self, count, width, dtype, finite=True):
        x = activations(count, width, device="cpu", dtype=dtype)
        info = torch.finfo(dtype)
        specials = [0.0, -0.0, info.tiny / 4, 100.0] + [math.inf, math.nan, -info.max] * (
            not finite
        )
        if x.numel() and self.chance():
            x[self.random.randrange(count)] = self.choice([0.0, 3.0])
            for _ in range(self.size(6)):
                x.view(-1)[self.random.randrange(x.numel())] = self.choice(specials)
        return x

    def product(self, step):
        """Tokens, channels and a width."""
        return self.size(300, 0), self.size(400), step * self.size(1500 // step)

    def bias(self, channels, dtype):
        return torch.randn(channels).to(dtype) if self.chance() else None

    def spoil(self, x):
        """A copy in which one row may hold NaN, and the mask of the others."""
        x, kept = x.clone(), torch.ones(len(x), dtype=torch.bool)
        if len(x) and self.chance(0.2):
            row = self.random.randrange(len(x))
            x[row, self.random.randrange(x.shape[1])], kept[row] = math.nan, False
        return x, kept

    def check_guards(self):
        for guarded in self._guarded:
            guarded.assert_guards_intact()


def _check_rows(out, kept, check):
    out = out.cpu()
    assert out[~kept].isnan().all()
    check(out[kept])


def _on(quantizer, device):
    moved = copy.copy(quantizer)
    for name, value in vars(quantizer).items():
        if torch.is_tensor(value):
            object.__setattr__(moved, name, value.to(device))
    return moved


def quantize(draw):
    x = draw.rows(draw.size(40, 0), draw.size(9000, 0), draw.choice(weight_cases.FLOATS), False)
    name = draw.choice(QUANTIZERS)
    quantizer, expected_of = quantizer_case(name, x.shape, "cpu")
    expected = expected_of(x)
    out = tuple(draw.output(t.shape, t.dtype) for t in expected[: None if name in DYNAMIC else 1])
    assert_same_bits(
        quantern.quantize_rows(draw.put(x), _on(quantizer, draw.device), out=out), expected
    )


def whole_scales(draw):
    x = draw.rows(draw.size(300), draw.size(700), draw.choice(weight_cases.FLOATS))
    assert_same_bits(
        quantern.quantize_rows(draw.put(x), quantern.PerTensor()), reference.quantize_tensor(x)
    )
    codes, scales = expected = reference.quantize_blocks(x)
    assert_same_bits(quantern.quantize_block_fp8(draw.put(x)), expected)
    values = quantern.dequantize(
        draw.put(codes), draw.put(scales), group_shape=(128, 128), dtype=x.dtype
    )
    exact = codes.double() * reference.spread(scales, x.shape, (128, 128))
    assert_same_bits(values, exact.float().to(x.dtype))


def prologue(draw):
    count, width, dtype = draw.size(30, 0), 2 * draw.size(6000), draw.choice(weight_cases.FLOATS)
    kind = draw.choice(["norm", "add norm", "silu", "gelu", "hadamard"])
    x, options = draw.rows(count, width * (2 if kind in ("silu", "gelu") else 1), dtype), {}
    if "norm" in kind:
        weight, residual = torch.randn(width).to(dtype), draw.rows(count, width, dtype)
        op, options = quantern.rms_norm, {"weight": draw.put(weight)}
        expected = prologue_reference.rms_norm(x + residual if "add" in kind else x, weight)
    elif kind == "hadamard":
        op, options = quantern.hadamard, {"block_size": largest_hadamard_block(width)}
        expected = prologue_reference.hadamard(x, options["block_size"])
    else:
        op, expected = getattr(quantern, f"{kind}_mul"), prologue_reference.gated(x, kind)

    def run(**more):
        adds = {"residual": draw.put(residual)} if "add" in kind else {}
        return op(draw.put(x), **options, **adds, **more)

    values = run(out=draw.output((count, width), dtype)).cpu()
    prologue_reference.assert_within(values, *expected)
    quantizer, expected_of = quantizer_case(draw.choice(QUANTIZERS), values.shape, "cpu")
    assert_same_bits(run(quantizer=_on(quantizer, draw.device)), expected_of(values))


def _gemm_output(draw, tokens, channels, dtype):
    """A GEMM's rows are dense."""
    guarded = Guarded(
        (tokens, channels), dtype, draw.device, (channels + draw.choice([0, 1, 8]), 1)
    )
    draw._guarded.append(guarded)
    return guarded.tensor if draw.chance(0.6) else None


def block_fp8(draw):
    (tokens, channels, width), dtype = draw.product(16), draw.choice(NARROW)
    offsets = (
        {"n_offset": draw.size(127, 0), "k_offset": 16 * draw.size(7, 0)} if draw.chance() else {}
    )
    x, bias = draw.rows(tokens, width, dtype), draw.bias(channels, dtype)
    codes, scales = weights(channels, width, "cpu", **offsets)
    operands = draw.put(codes, True), draw.put(scales), draw.put(bias)
    options = {"out": _gemm_output(draw, tokens, channels, dtype), **offsets}
    spoiled, kept = draw.spoil(x)
    if draw.chance():
        out = quantern.block_fp8_linear(draw.put(spoiled), *operands, **options)
    else:
        a = reference.quantize_groups(spoiled, offset=offsets.get("k_offset", 0))
        out = quantern.block_fp8_gemm(*map(draw.put, a), *operands, out_dtype=dtype, **options)
    _check_rows(
        out,
        kept,
        lambda rows: reference.assert_linear(rows, x[kept], codes, scales, bias, **offsets),
    )


def scaled(draw):
    (tokens, channels, width), dtype = draw.product(16), draw.choice(NARROW)
    scheme, bias_dtype = draw.choice(list(scaled_cases.SCHEMES)), draw.choice([None, dtype])
    layer, x = (
        scaled_cases.random_layer(channels, width, "cpu", scheme, bias_dtype),
        draw.rows(tokens, width, dtype),
    )
    gemm, out = scaled_cases.as_gemm(layer, x), _gemm_output(draw, tokens, channels, dtype)
    operands = draw.put(layer.weight, True), draw.put(layer.weight_scale), draw.put(layer.bias)
    options = {"weight_sums": draw.put(layer.weight_sums), "out": out}
    if draw.chance():
        given = {
            name: draw.put(getattr(layer, name)) for name in ("input_scale", "input_zero_point")
        }
        out = quantern.scaled_linear(draw.put(x), *operands, **given, **options)
    else:
        options |= {"a_zero_point": draw.put(gemm.a_zero_point), "out_dtype": dtype}
        out = quantern.scaled_gemm(draw.put(gemm.a), draw.put(gemm.a_scale), *operands, **options)
    gemm.check(out.cpu(), layer.bias)


def unquantized(draw):
    (tokens, channels, width), dtype = draw.product(8), draw.choice(NARROW)
    x, weight = draw.rows(tokens, width, dtype), draw.rows(channels, width, dtype) / 64
    bias, (spoiled, kept) = draw.bias(channels, dtype), draw.spoil(x)
    out = _gemm_output(draw, tokens, channels, draw.choice([dtype, torch.float32]))
    out = quantern.linear(draw.put(spoiled), draw.put(weight, True), draw.put(bias), out=out)
    _check_rows(out, kept, lambda rows: scaled_cases.assert_product(rows, x[kept], weight, bias))


def weight_only(draw):
    (tokens, channels, width), dtype = draw.product(1), draw.choice(NARROW)
    as_awq, group_size = draw.chance(0.2), draw.choice([32, 64, 128, 256, -1])
    form = {"group_size": group_size}
    if as_awq:
        channels = -(-channels // 8) * 8
    else:
        form |= {"code": draw.choice(["int4", "int8", "fp8"]), "zero_points": draw.chance()}
        form |= {"scale_dtype": draw.choice(weight_cases.FLOATS)}
        form["act_order"] = group_size > 0 and draw.chance(0.3)
    weight = weight_cases.random_weight(channels, width, "cpu", **form)
    # The bound is on a sum of many rounded weights, which one outlier would not be.
    x, bias = activations(tokens, width, device="cpu", dtype=dtype), draw.bias(channels, dtype)
    (spoiled, kept), out = draw.spoil(x), _gemm_output(draw, tokens, channels, dtype)
    if as_awq:
        stored = (tensor.to(draw.device) for tensor in weight_cases.awq_tensors(weight).values())
        options = {"bias": draw.put(bias), "group_size": group_size, "out": out}
        out = quantern.awq_linear(draw.put(spoiled), *stored, **options)
    else:
        names = ("codes", "scales", "zero_points", "g_idx")
        packed = replace(
            weight, **{name: draw.put(getattr(weight, name)) for name in names}
        ).packed()
        assert_same_bits(packed.unpack().codes, weight.codes)
        assert torch.equal(packed.dequantize(torch.float32).cpu(), weight.values().float())
        out = quantern.weight_only_linear(draw.put(spoiled), packed, draw.put(bias), out=out)
    _check_rows(
        out, kept, lambda rows: weight_cases.assert_product(rows, x[kept], weight.values(), bias)
    )


def routing(draw):
    groups, group_size, biased = draw.size(32), draw.size(32), draw.chance()
    top_groups = draw.size(groups)
    logits = torch.randn(8 + draw.size(70), groups * group_size).to(
        draw.choice(weight_cases.FLOATS)
    )
    bias = draw.put(0.1 * torch.randn(groups * group_size)) if biased else None
    top_k, scoring = (
        draw.size(min(top_groups * group_size, 32)),
        draw.choice(["softmax", "sigmoid"]),
    )
    assert_routing(draw.put(logits), top_k, scoring, draw.chance(), bias, groups, top_groups)


def experts(draw):
    routed, shared, kind = draw.size(9), draw.size(2, 0), draw.choice(expert_cases.FORMATS)
    hidden, intermediate = (16 * draw.size(17, 4) for _ in range(2))
    case = expert_cases.random_case(
        kind, routed + shared, "cpu", hidden, intermediate, shared_experts=shared
    )
    top_k, dtype = draw.size(min(routed, 8)), draw.choice(NARROW)
    x, ids, factors = expert_cases.random_input(
        draw.size(400, 0), top_k, routed, "cpu", hidden, dtype
    )
    ids = ids.masked_fill(torch.rand(ids.shape) < 0.1, draw.choice([-1, routed, 2**31 - 1]))
    ids = ids.to(draw.choice([torch.int32, torch.int64]))
    layer, inputs = case.layer.to(draw.device), [draw.put(tensor) for tensor in (x, ids, factors)]
    if kind == "awq" or draw.chance():
        out = layer(*inputs)
    else:
        out = draw.output(x.shape, dtype, True)
        quantern.fp8_moe(*inputs, *layer.state_dict().values(), shared_experts=shared, out=out)
    case.check(out.cpu(), x, ids, factors)


def grouped(draw):
    count, rows, channels, width = (
        draw.size(6),
        draw.size(150),
        8 * draw.size(40),
        16 * draw.size(40),
    )
    codes, scales = map(
        torch.stack, zip(*(weights(channels, width, "cpu") for _ in range(count)), strict=True)
    )
    shape = (count, rows) if draw.chance() else (rows,)
    a, a_scale = (
        scaled_cases.codes((*shape, width), reference.FP8, "cpu"),
        scaled_cases.scales((*shape, scales.shape[2]), "cpu"),
    )
    operands = draw.put(a), draw.put(a_scale), draw.put(codes, True), draw.put(scales)
    out = draw.output((*shape, channels), draw.choice(NARROW), True)
    if len(shape) == 1:
        ids = torch.randint(-1, count + 1, shape)
        quantern.grouped_gemm(*operands, draw.put(ids), out=out)
    else:
        counts = torch.randint(-1, rows + 2, (count, 1))
        ids = torch.where(torch.arange(rows) < counts, torch.arange(count)[:, None], -1)
        quantern.masked_grouped_gemm(*operands, draw.put(counts[:, 0].int()), out=out)
    out = out.cpu()
    assert out[(ids < 0) | (ids >= count)].isnan().all()
    for expert, own in ((expert, ids == expert) for expert in range(count)):
        reference.assert_gemm(out[own], a[own], a_scale[own], codes[expert], scales[expert])


def mla(draw):
    lengths = [draw.size(700, 0) for _ in range(draw.size(6))]
    shape = draw.size(128), draw.choice([1, 1, 1, 2, 4]), 2 ** draw.random.randrange(8)
    batch = mla_cases.make_batch(
        lengths, "cpu", *shape, draw.choice(NARROW), draw.chance(0.3), draw.choice([1, 9000])
    )
    batch = replace(batch, causal=draw.chance(0.8))
    moved = {
        name: draw.put(getattr(batch, name)) for name in ("q", "table", "lengths", "cache_scale")
    }
    results = (
        draw.output((*batch.q.shape[:-1], 512), batch.q.dtype, True),
        batch.q.new_empty(batch.q.shape[:-1], dtype=torch.float32, device=draw.device),
    )
    out, lse = replace(batch, cache=draw.put(batch.cache, True), **moved).run(
        out=results if draw.chance() else None
    )
    batch.assert_right(out.cpu(), lse.cpu())


def mla_cache(draw):
    tokens, page_size, dtype = draw.size(70, 0), 2 ** draw.random.randrange(8), draw.choice(NARROW)
    entries, pages = draw.rows(tokens, 576, dtype, False), 100 // page_size + 1
    scale = torch.tensor([draw.choice([1.0, 0.011])]) if draw.chance() else None
    slots = torch.randperm(pages * page_size + 20)[:tokens] - 10
    cache = draw.output((pages, page_size, 576), dtype if scale is None else reference.FP8, True)
    expected, kept = (
        bits(cache).flatten(0, 1).cpu().clone(),
        (slots >= 0) & (slots < pages * page_size),
    )
    parts = (draw.put(tensor) for tensor in (entries[:, :512], entries[:, 512:], slots))
    quantern.write_mla_cache(cache, *parts, cache_scale=draw.put(scale))
    expected[slots[kept]] = bits(entries if scale is None else reference.encode(entries, scale))[
        kept
    ]
    assert_same_bits(cache.flatten(0, 1), expected.view(cache.dtype))


def attention(draw):
    lengths, cache_heads = [draw.size(600, 0) for _ in range(draw.size(3, 0))], draw.size(4)
    shape = draw.size(17) * cache_heads, cache_heads, draw.choice([64, 128])
    arguments, guards = attention_case(
        lengths, *shape, draw.device, draw.choice(NARROW), draw.chance()
    )
    check_attention(
        arguments | {name: draw.put(arguments[name]) for name in ("q", "k", "cos")}, guards
    )


CASES = [quantize, whole_scales, prologue, block_fp8, scaled, unquantized, weight_only]
CASES += [routing, experts, grouped, mla, mla_cache, attention]

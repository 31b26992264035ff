"""Operands of the attention step, and its contract in float64."""

import torch

import quantern
from tensors import Guarded, activations, assert_same_bits


def attention_case(
    lengths, heads, cache_heads, width, device, dtype=torch.bfloat16, norms=True, room=3
):
    """q, k and v are columns of one tensor. The caches hold NaN past each length."""
    sequences, capacity = len(lengths), max(lengths, default=0) + room
    qkv = activations(sequences, heads + 2 * cache_heads, width, device=device, dtype=dtype)
    angles = 6 * torch.rand(sequences, width, device=device)
    arguments = dict(zip("qkv", qkv.split([heads, cache_heads, cache_heads], 1), strict=True))
    arguments |= {"cos": angles.cos().to(dtype), "sin": angles.sin(), "softmax_scale": 0.07}
    arguments["lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
    guards = []
    for name, gap in (("keys", 0), ("values", 8)):
        strides = (cache_heads * capacity * (width + gap), capacity * (width + gap), width + gap, 1)
        guards.append(Guarded((sequences, cache_heads, capacity, width), dtype, device, strides))
        arguments[name] = guards[-1].tensor
        for row, length in zip(arguments[name], lengths, strict=True):
            row[:, : max(length, 0)].normal_()
    if norms:
        arguments["q_norm"] = (1 + torch.rand(width, device=device)).to(dtype)
        arguments["k_norm"] = 1 + torch.rand(width, device=device)
    return arguments, guards


def prepared(arguments, name):
    heads = arguments[name].double()
    if (weight := arguments.get(f"{name}_norm")) is not None:
        heads = heads * weight / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    low, high = heads.chunk(2, -1)
    terms = (
        heads * arguments["cos"][:, None],
        torch.cat([-high, low], -1) * arguments["sin"][:, None],
    )
    rounding = torch.finfo(arguments[name].dtype).eps / 2
    values = sum(terms)
    return values, rounding * values.abs() + 1e-6 * sum(map(abs, terms)) + 1e-7


def check_attention(arguments, guards):
    q, keys, values = arguments["q"], arguments["keys"], arguments["values"]
    before = keys.clone(), values.clone()
    out = Guarded(q.shape, q.dtype, q.device)
    quantern.attention_step(**arguments, out=out.tensor)
    (queries, query_errors), (key, key_error) = (prepared(arguments, name) for name in "qk")
    rounding, group = torch.finfo(q.dtype).eps / 2, q.shape[1] // keys.shape[1]
    for index, length in enumerate(arguments["lengths"].tolist()):
        assert ((keys[index, :, length] - key[index]).abs() <= key_error[index]).all()
        before[0][index, :, length] = keys[index, :, length]
        before[1][index, :, length] = arguments["v"][index]
        seen, rows = (
            cache[index, :, : length + 1].double().repeat_interleave(group, 0) for cache in before
        )
        scale = arguments["softmax_scale"]
        weights = (scale * queries[index, :, None] @ seen.mT).softmax(-1)
        expected = weights @ rows
        # A score's error moves the result towards its token. Weights are rounded for the product.
        drift = scale * query_errors[index, :, None] @ seen.abs().mT
        bound = (weights * drift) @ (rows - expected).abs() + rounding * (weights @ rows.abs())
        bound += rounding * expected.abs() + 1e-6
        assert ((out.tensor[index, :, None] - expected).abs() <= bound).all()
    assert_same_bits((keys, values), before)
    for guard in (out, *guards):
        guard.assert_guards_intact()
    return out.tensor

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantern
from attention_cases import attention_case, check_attention, prepared
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import (
    Guarded,
    activations,
    assert_chained_replays_equal_unchained,
    assert_same_bits,
    refuses,
    strided_copies,
)


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 300), max_size=5),
    cache_heads=st.integers(1, 9),
    group=st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17]),
    width=st.sampled_from([64, 128]),
    norms=st.booleans(),
    room=st.integers(1, 20),
)
def test_any_shape(device, dtype, lengths, cache_heads, group, width, norms, room):
    check_attention(
        *attention_case(
            lengths, group * cache_heads, cache_heads, width, device, dtype, norms, room
        )
    )


@pytest.mark.parametrize(
    "lengths", [[5000], [1023, 1024, 1025], [700, 0] * 4, [130, 16, 15, 17] * 4, [260] * 40]
)
def test_every_cluster_size_and_several_tiles_for_a_warp(device, lengths):
    check_attention(*attention_case(lengths, 16, 4, 128, device))


def test_one_large_score_takes_all_weight(device):
    arguments, guards = attention_case([200], 2, 1, 64, device, norms=False)
    arguments["keys"][0, 0, 77] = 500 * prepared(arguments, "q")[0][0, 0]
    assert_same_bits(check_attention(arguments, guards)[0, 0], arguments["values"][0, 0, 77])


def test_weights_below_the_range_of_fp16_count(device):
    arguments, guards = attention_case([16], 1, 1, 64, device, torch.float16, norms=False)
    query = prepared(arguments, "q")[0][0, 0]
    arguments["k"].zero_()
    keys, values = arguments["keys"][0, 0], arguments["values"][0, 0]
    keys[:16], values[:16] = 0, 30000
    # The others then have 2^-26 of its weight, which FP16 would round to zero.
    score = 26 * math.log(2) / arguments["softmax_scale"]
    keys[0], values[0] = score * query / query.square().sum(), 0
    check_attention(arguments, guards)


@pytest.mark.parametrize("length", [-1, 12, 2**40])
def test_a_length_outside_the_cache_gives_nan_and_writes_nothing(device, length):
    arguments, guards = attention_case([9, 9], 4, 2, 64, device)
    before = arguments["keys"][0].clone(), arguments["values"][0].clone()
    arguments["lengths"] = torch.tensor([length, 9], device=device)
    out = quantern.attention_step(**arguments)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
    assert_same_bits((arguments["keys"][0], arguments["values"][0]), before)
    for guard in guards:
        guard.assert_guards_intact()


def test_strides_change_no_bit(device):
    arguments, _ = attention_case([40, 7], 6, 6, 64, device)
    expected = quantern.attention_step(**arguments)
    for name in "qkv":
        for copy in strided_copies(arguments[name]).values():
            assert_same_bits(quantern.attention_step(**arguments | {name: copy}), expected)
    by_token = arguments["keys"].transpose(1, 2).contiguous().transpose(1, 2)
    others = {"keys": by_token, "cos": arguments["cos"].T.contiguous().T}
    others["lengths"] = arguments["lengths"].long().repeat_interleave(3)[::3]
    assert_same_bits(quantern.attention_step(**arguments | others), expected)


def test_batch_invariance(device, batch_invariant):
    arguments, _ = attention_case([1500] + [30] * 39, 8, 4, 64, device)
    alone = {
        name: value[:1] if torch.is_tensor(value) and len(value) == 40 else value
        for name, value in arguments.items()
    }
    assert_same_bits(quantern.attention_step(**alone), quantern.attention_step(**arguments)[:1])


def test_schema_and_compiling(device):
    arguments, _ = attention_case([20, 3], 4, 2, 64, device)
    fresh = {name: arguments[name].nan_to_num() for name in ("keys", "values")}
    with Recorder() as recorder:
        expected = quantern.attention_step(**arguments)
    ((op, (out, _, _, *others)),) = recorder.calls
    caches = [cache.clone() for cache in fresh.values()]
    assert_schema_and_fake_hold(op, (torch.zeros_like(out), *caches, *others))
    compiled = torch.compile(quantern.attention_step, backend="quantern", fullgraph=True)
    assert_same_bits(compiled(**arguments | fresh), expected)
    assert_same_bits(fresh["keys"], arguments["keys"].nan_to_num())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q.float(), "q has dtype float32"),
        ("q", lambda q: q[..., :32], "q has heads of 32 values, expected 64 or 128"),
        ("q", lambda q: q[:, :3], "keys has 2 heads, expected a divisor of 3"),
        ("k", lambda k: k[:1], "k has shape [1, 2, 64], expected [2, 2, 64]"),
        ("sin", lambda sin: sin[:, :32], "sin has shape [2, 32], expected [2, 64]"),
        ("k_norm", lambda norm: norm[1:], "k_norm has shape [63], expected [64]"),
        ("values", lambda values: values[:, :, 1:], "values has shape [2, 2, 7, 64]"),
        ("keys", lambda keys: keys.mT.contiguous().mT, "rows must be dense"),
        ("lengths", lambda lengths: lengths.float(), "lengths has dtype float32"),
        ("softmax_scale", lambda _: 0.0, "softmax_scale is 0"),
        ("eps", lambda _: -1.0, "eps is -1"),
    ],
)
def test_refusals(device, name, change, message):
    arguments, _ = attention_case([5, 2], 4, 2, 64, device)
    arguments[name] = change(arguments.get(name))
    before, out = arguments["values"].clone(), Guarded((2, 4, 64), torch.bfloat16, device)
    with refuses(message):
        quantern.attention_step(**arguments, out=out.tensor)
    out.assert_unwritten()
    assert_same_bits(arguments["values"], before)
    arguments, _ = attention_case([5, 2], 4, 2, 64, device)
    with refuses("keys overlaps values"):
        quantern.attention_step(**arguments | {"values": arguments["keys"]})


@pytest.mark.gpu
def test_chained_between_its_producer_and_its_reader():
    arguments, _ = attention_case([600, 33], 8, 2, 128, "cuda")
    first, last = (activations(*shape, device="cuda") / 50 for shape in ((1536, 4096), (512, 1024)))
    overlaps = (
        quantern.Overlap.EARLY_SUCCESSOR,
        quantern.Overlap.CHAINED,
        quantern.Overlap.EARLY_WEIGHTS,
    )

    def forward(x, chained):
        before, own, after = overlaps if chained else [quantern.Overlap.NONE] * 3
        parts = quantern.linear(x, first, overlap=before).view(2, 12, 128).split([8, 2, 2], 1)
        out = quantern.attention_step(
            **arguments | dict(zip("qkv", parts, strict=True)), overlap=own
        )
        return quantern.linear(out.flatten(1), last, overlap=after)

    assert_chained_replays_equal_unchained(forward, activations(2, 4096, device="cuda"))


@pytest.mark.gpu
@pytest.mark.large
def test_a_cache_past_2_to_the_31_elements():
    arguments, _ = attention_case([50, 50], 4, 2, 128, "cuda")
    expected = quantern.attention_step(**arguments)
    for name in ("keys", "values"):
        large = arguments[name].new_empty(2, 2, 2**23 + 8, 128)
        large[:, :, :50] = arguments[name][:, :, :50]
        arguments[name] = large
    assert_same_bits(quantern.attention_step(**arguments), expected)
    assert_same_bits(arguments["values"][:, :, 50], arguments["v"])

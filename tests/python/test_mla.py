from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantern
from mla_cases import SCALE, Batch, make_batch
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import (
    Guarded,
    assert_chained_replays_equal_unchained,
    assert_same_bits,
    peak_bytes,
    refuses,
)

both_caches = pytest.mark.parametrize("fp8", [False, True], ids=["16bit", "fp8"])
# Above 16 rows, the table's width chooses the kernel.
ROOMS = [0, 10000]
both_widths = pytest.mark.parametrize("room", ROOMS, ids=["narrow", "wide"])


@pytest.fixture(params=[16, 24, 40], ids=["narrow", "wide", "wider"])
def kernel_heads(request):
    """The batch-invariant mode takes a wide kernel whatever the table's width."""
    if request.param > 16:
        request.getfixturevalue("batch_invariant")
    return request.param


@both_caches
@both_widths
@pytest.mark.parametrize("heads", [1, 5, 16, 17, 32, 33, 64, 65, 128])
def test_head_counts(device, dtype, heads, fp8, room):
    make_batch([13, 300, 64, 1, 97], device, heads, dtype=dtype, fp8=fp8, room=room).check()


@both_caches
@pytest.mark.parametrize("page_size", [1, 2, 4, 8, 16, 32, 64, 128])
def test_page_sizes(device, page_size, fp8):
    make_batch([13, 700, 128, 31, 33], device, page_size=page_size, fp8=fp8, room=200).check()


@both_widths
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("tokens", "heads"), [(2, 16), (3, 7), (4, 40), (8, 128)])
def test_several_query_tokens(device, tokens, heads, causal, room):
    # The causal edge falls in one tile, across two, and before the start.
    batch = make_batch([tokens, 33, 64, 1, 130], device, heads, tokens, page_size=16, room=room)
    replace(batch, causal=causal).check()


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 400), min_size=1, max_size=6),
    heads=st.integers(1, 128),
    tokens=st.integers(1, 4),
    page_shift=st.integers(0, 7),
    fp8=st.booleans(),
    room=st.sampled_from(ROOMS),
)
def test_any_shape(device, lengths, heads, tokens, page_shift, fp8, room):
    make_batch(lengths, device, heads, tokens, 2**page_shift, fp8=fp8, room=room).check()


@both_caches
def test_the_error_is_near_that_of_rounding(device, fp8):
    assert make_batch([2000, 900], device, 32, fp8=fp8).check() < 0.0025


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize("heads", [16, 32, 48, 128])
@pytest.mark.parametrize(
    "lengths",
    [[1024], [4224], [65000], [4096] * 8, [3, 40000, 0, 700] * 2, list(range(0, 900, 3))],
    ids=["short", "one-tile-each", "long", "even", "mixed", "many"],
)
def test_every_kind_of_split(lengths, heads, fp8):
    batch = make_batch(lengths, "cuda", heads, fp8=fp8)
    assert batch.check() < 0.0025
    assert_same_bits(batch.run(), batch.run())


@pytest.mark.parametrize("size", [1e-20, 1e20])
@both_caches
def test_values_outside_the_range_of_fp16(device, size, fp8, kernel_heads):
    batch = make_batch([500], device, kernel_heads, fp8=fp8)
    sized = {"cache_scale": batch.cache_scale * size} if fp8 else {"cache": batch.cache * size}
    replace(batch, q=batch.q / size, **sized).check()


@pytest.mark.parametrize("steepest", [3, 50])
def test_scores_that_rise_or_fall(device, dtype, kernel_heads, steepest):
    """Under a gentle rise the wide kernel keeps its base for some tiles, and the weights grow."""
    batch = make_batch([640], device, kernel_heads, dtype=dtype)
    ramp = torch.linspace(-40, 40, 640, device=device)
    batch.cache[batch.table[0].long(), :, 575] = ramp.view(10, 64).to(dtype)
    batch.q[..., 575] = torch.linspace(-steepest, steepest, kernel_heads, device=device)
    batch.check()


@both_caches
def test_unused_slots_change_no_bit(device, fp8, kernel_heads):
    batch = make_batch([13, 0, 70], device, kernel_heads, page_size=4, fp8=fp8, room=9)
    cleaned = batch.cache.float().nan_to_num(0).to(batch.cache.dtype)
    table = batch.table.clamp(0, len(cleaned) - 1)
    assert_same_bits(batch.run(), replace(batch, cache=cleaned, table=table).run())


def test_empty_sequences(device):
    out, lse = make_batch([0, 50, 0], device).run()
    assert (out[::2] == 0).all()
    assert (lse[::2] == -torch.inf).all()
    batch = make_batch([0, 0], device)
    replace(batch, cache=batch.cache[:0]).check()
    out, lse = batch.subset(slice(0)).run()
    assert (out.shape, lse.shape) == ((0, 1, 16, 512), (0, 1, 16))


@both_caches
@pytest.mark.parametrize(
    ("length", "place", "page"),
    [(-1, 0, 0), (641, 0, 0), (2**31 - 1, 0, 0), (513, 0, -1), (513, 3, 22), (513, 8, 2**31 - 1)],
)
def test_a_wrong_length_or_page_spoils_only_its_sequence(
    device, length, place, page, fp8, kernel_heads
):
    batch = make_batch([100, 640, 500], device, kernel_heads, tokens=2, fp8=fp8)
    assert len(batch.cache) == 22
    batch.lengths[1], batch.table[1, place] = length, page
    out, lse = batch.run()
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    batch.subset([0, 2]).assert_right(out[::2], lse[::2])


@both_caches
def test_a_nan_in_a_query_or_a_token_shows(device, fp8, kernel_heads):
    batch = make_batch([300, 300], device, kernel_heads, fp8=fp8)
    batch.q[0, 0, 3, 570] = torch.nan
    batch.cache.view(torch.uint8)[batch.table[1, 2], 5, :2] = 0xFF
    expected = torch.zeros(2, 1, kernel_heads, dtype=torch.bool, device=device)
    expected[0, 0, 3] = expected[1] = True
    out, lse = batch.run()
    assert torch.equal(out.isnan(), expected[..., None].expand_as(out))
    assert torch.equal(lse.isnan(), expected)


def _strided(tensor, strides, misalignment=0):
    return Guarded(tensor.shape, tensor.dtype, tensor.device, strides, misalignment).holding(tensor)


@both_caches
def test_strides_change_no_bit(device, fp8):
    batch = make_batch([70, 200, 9], device, 6, 2, 16, fp8=fp8)
    out, lse = batch.run()
    nope, rope = batch.q.split([512, 64], -1)
    for q in [
        (nope.contiguous(), rope.contiguous()),
        (_strided(nope, (1024, 512, 3072, 1)), rope),  # As a product for each head leaves it.
        (_strided(nope, None, 1), _strided(rope, (12, 6, 1, 36))),
    ]:
        assert_same_bits(batch.run(q=q), (out, lse))
    padded = replace(
        batch,
        cache=_strided(batch.cache, (17 * 592, 592, 1)),
        table=_strided(batch.table, (1, 5)),
        lengths=_strided(batch.lengths, (3,)),
    )
    assert_same_bits(padded.run(), (out, lse))
    wide = Guarded(out.shape, out.dtype, device, (12 * 520, 6 * 520, 520, 1))
    assert_same_bits(batch.run(out=(wide.tensor, torch.empty_like(lse))), (out, lse))
    wide.assert_guards_intact()


def test_one_query_token_needs_no_dimension(device):
    batch = make_batch([70, 9], device)
    assert_same_bits(batch.run(q=batch.q[:, 0]), tuple(part[:, 0] for part in batch.run()))


@both_caches
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.usefixtures("batch_invariant")
def test_batch_invariance(device, heads, fp8):
    lengths = [40000, 513, 3000, 7, 0, 9000] * 3 if device == "cuda" else [70, 7, 0]
    batch = make_batch(lengths, device, heads, fp8=fp8)
    out, lse = batch.run()
    batch.assert_right(out, lse)
    for index, length in enumerate(lengths[:6]):
        alone = batch.subset([index])
        alone = replace(alone, table=alone.table[:, : -(-length // 64)])
        assert_same_bits(alone.run(), (out[[index]], lse[[index]]))


@pytest.mark.gpu
def test_one_graph_serves_growing_lengths():
    batch = make_batch([20000, 5000, 100], "cuda")
    full = batch.lengths.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = batch.run()
    for limit in (0, 1, 33, 1000, 6000, 20000):
        torch.clamp(full, max=limit, out=batch.lengths)
        graph.replay()
        batch.assert_right(*results)


@pytest.mark.gpu
@both_caches
def test_chained_calls_see_the_tokens_just_written(fp8):
    batch = make_batch([3000, 64], "cuda", fp8=fp8)
    slots = torch.stack([batch.table[0, 46] * 64 + 55, batch.table[1, 0] * 64 + 63])

    def forward(q, chained):
        nope, rope = q.split([512, 64], -1)
        for step in range(4):
            last = quantern.Overlap.EARLY_WEIGHTS if step == 3 else quantern.Overlap.CHAINED
            writing = quantern.Overlap.EARLY_SUCCESSOR * chained
            entry = (nope[:, 0, step], rope[:, 0, step], slots)
            quantern.write_mla_cache(
                batch.cache, *entry, cache_scale=batch.cache_scale, overlap=writing
            )
            nope, _ = batch.run(q=(nope, rope), overlap=last * chained)
        return nope

    assert_chained_replays_equal_unchained(forward, batch.q)


@pytest.mark.gpu
def test_scratch_does_not_grow_with_the_context():
    short, long = (make_batch([length] * 4, "cuda", 128) for length in (2000, 50000))
    assert peak_bytes(short.run) == peak_bytes(long.run) < 20 << 20


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("page_size", [4, 64])
def test_a_million_tokens_in_a_cache_past_2_31_elements(page_size):
    cache = torch.empty(2**22 // page_size, page_size, 576, dtype=torch.bfloat16, device="cuda")
    table = len(cache) - 1 - torch.randperm(2**20 // page_size, dtype=torch.int32, device="cuda")
    entries = torch.randn(2**20, 576, dtype=torch.bfloat16, device="cuda")
    slots = (table[:, None] * page_size + torch.arange(page_size, device="cuda")).flatten()
    quantern.write_mla_cache(cache, entries[:, :512], entries[:, 512:], slots)
    assert_same_bits(cache.flatten(0, 1)[slots], entries)
    q = torch.randn(1, 1, 16, 576, dtype=torch.bfloat16, device="cuda")
    lengths = torch.tensor([2**20], dtype=torch.int32, device="cuda")
    assert Batch(q, cache, table[None], lengths).check() < 0.0025


def test_it_compiles_once_for_every_batch(device):
    batch = make_batch([70, 9, 33, 200, 5], device, fp8=True)
    new = torch.randn(5, 576, device=device).bfloat16()
    slots = batch.table[:, 0] * 64

    def step(q, new, slots, table, lengths):
        scale = {"cache_scale": batch.cache_scale}
        quantern.write_mla_cache(batch.cache, new[:, :512], new[:, 512:], slots, **scale)
        return quantern.mla_decode(q, batch.cache, table, lengths, SCALE, **scale)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for count in (5, 2, 3):
        arguments = [
            part[:count].clone()
            for part in (batch.q, new.normal_(), slots, batch.table, batch.lengths)
        ]
        with torch._dynamo.config.patch(error_on_recompile=count != 5):
            assert_same_bits(compiled(*arguments), step(*arguments))


def test_schemas_and_fakes(device):
    batch = make_batch([70, 9], device, tokens=2)
    with Recorder() as recorder:
        results = batch.run()
        batch.run(out=results)
    for result in results:
        result.zero_()
    assert len(recorder.calls) == 2
    for op, arguments in recorder.calls:
        assert_schema_and_fake_hold(op, arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"q": b.q[..., :512]}, "q has shape [2, 1, 16, 512], expected [..., 576]"),
        (lambda b: {"q": b.q.float()}, "q_nope has dtype float32, expected bfloat16 or float16"),
        (lambda b: {"q": b.q[0, 0]}, "q_nope has shape [16, 512], expected 3 dimensions"),
        (lambda b: {"q": b.q.repeat(1, 1, 9, 1)}, "q_nope has 144 heads, expected 1 to 128"),
        (lambda b: {"q": b.q.repeat(1, 9, 1, 1)}, "q_nope has 9 tokens for each sequence"),
        (lambda b: {"q": (b.q[..., :512], b.q[..., :32])}, "q_pe has shape [2, 1, 16, 32]"),
        (lambda b: {"cache": b.cache.half()}, "cache has dtype float16, expected bfloat16 or"),
        (lambda b: {"cache": b.cache[:, :48]}, "cache has pages of 48 tokens, expected a power"),
        (lambda b: {"cache": b.cache[..., :512]}, "expected [5, 64, 576]"),
        (lambda b: {"cache": b.cache.mT.contiguous().mT}, "entries must be dense"),
        (lambda b: {"cache": b.cache.to(torch.float8_e4m3fn)}, "cache_scale is missing"),
        (lambda b: {"cache_scale": b.q.new_ones(1).float()}, "cache_scale is given, expected none"),
        (lambda b: {"table": b.table.long()}, "page_table has dtype int64, expected int32"),
        (lambda b: {"table": b.table[:1]}, "page_table has shape [1, 2], expected [2, 2]"),
        (lambda b: {"table": b.table[:, :1].expand(2, 2**19)}, "expected at most 2^24"),
        (lambda b: {"lengths": b.lengths[:1]}, "lengths has shape [1], expected [2]"),
    ],
)
def test_refusals(device, change, message):
    batch = make_batch([70, 9], device)
    out = Guarded((2, 1, 16, 512), batch.q.dtype, device)
    with refuses(message):
        replace(batch, **change(batch)).run(out=(out.tensor, torch.empty(2, 1, 16, device=device)))
    out.assert_unwritten()


def test_refused_scales_and_outputs(device):
    batch = make_batch([70, 9], device)
    out, lse = batch.run()
    for scale in (0.0, -1.0, torch.inf, torch.nan):
        with refuses("expected a positive, finite number"):
            quantern.mla_decode(batch.q, batch.cache, batch.table, batch.lengths, scale)
    with refuses("out is one tensor, expected a pair"):
        batch.run(out=out)
    with refuses("out overlaps q_nope"):
        batch.run(out=(batch.q[..., :512], lse))
    with refuses("it must be dense"):
        batch.run(out=(out, lse.repeat(1, 1, 2)[..., ::2]))

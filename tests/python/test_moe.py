"""The expert layer's results. test_expert_layers.py has its state, and its errors."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantern
from cards import only_hopper
from expert_cases import BATCHES, FORMATS, fp8_case, random_case, random_input
from quantern import Overlap
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import (
    Guarded,
    assert_chained_replays_equal_unchained,
    assert_same_bits,
    peak_bytes,
    strided_copies,
)

every_format = pytest.mark.parametrize("kind", FORMATS)
every_batch = pytest.mark.parametrize(("tokens", "top_k", "experts"), BATCHES)


@every_format
@every_batch
def test_every_plan(kind, tokens, top_k, experts, device, dtype):
    case = random_case(kind, experts, device)
    inputs = random_input(tokens, top_k, experts, device, dtype=dtype)
    out = case.layer(*inputs)
    case.check(out, *inputs)
    assert_same_bits(case.layer(*inputs), out)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 16, 64, 256, 2000])
@pytest.mark.parametrize(
    ("kind", "experts", "top_k", "sizes"),
    [
        ("block", 128, 8, (2048, 768)),
        ("block", 64, 8, (7168, 256)),
        ("channel", 32, 6, (2048, 1408)),
        ("awq", 32, 4, (2048, 768)),
    ],
)
def test_model_sizes(kind, experts, top_k, sizes, tokens):
    case = random_case(kind, experts, "cuda", *sizes)
    inputs = random_input(tokens, top_k, experts, "cuda", sizes[0])
    case.check(case.layer(*inputs), *inputs)


@settings(max_examples=25)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from([1, 2, 3, 7, 17, 33, 83, 150]),
    st.integers(1, 11),
    st.tuples(st.integers(1, 40), st.integers(1, 20)),
    st.integers(0, 2),
    st.data(),
)
def test_any_shape(device, kind, tokens, routed, sizes, shared, data):
    hidden, intermediate = (16 * size for size in sizes)
    case = random_case(kind, routed + shared, device, hidden, intermediate, shared_experts=shared)
    inputs = random_input(tokens, data.draw(st.integers(1, routed)), routed, device, hidden)
    case.check(case.layer(*inputs), *inputs)


@pytest.mark.parametrize("kind", ["block", "awq"])
@every_batch
@pytest.mark.usefixtures("batch_invariant")
def test_equals_the_dense_ops_bit_for_bit(kind, tokens, top_k, experts, device):
    layer = random_case(kind, experts, device, 256, 128).layer
    x, ids, weights = random_input(tokens, top_k, experts, device, 256)
    weights = 2 ** weights.mul(3).round()  # Their products are exact.
    state = layer.state_dict()

    def linear(name, expert, values):
        if kind == "block":
            return quantern.block_fp8_linear(
                values, state[name][expert], state[f"{name}_scale_inv"][expert]
            )
        parts = ["down"] if name == "down_proj" else ["gate", "up"]
        packed = (layer.layout.pack(state, f"{expert}.{part}_proj.") for part in parts)
        return torch.cat([quantern.weight_only_linear(values, weight) for weight in packed], 1)

    pairs = x.new_empty(tokens, top_k, 256)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        hidden = quantern.silu_mul(linear("gate_up_proj", expert, x[rows]))
        pairs[rows, slots] = linear("down_proj", expert, hidden)
    expected = sum((pairs * weights[..., None]).unbind(1))
    assert_same_bits(layer(x, ids, weights), expected.to(x.dtype))


@every_format
@pytest.mark.usefixtures("batch_invariant")
def test_a_token_does_not_depend_on_its_batch(kind, device):
    layer = random_case(kind, 8, device).layer
    inputs = random_input(700, 2, 8, device)
    out = layer(*inputs)
    for tokens in (1, 9, 60, 130):
        assert_same_bits(layer(*(tensor[-tokens:] for tensor in inputs)), out[-tokens:])


@every_format
@every_batch
@pytest.mark.parametrize("busy", ["first", "last", "middle"])
def test_all_tokens_on_one_expert(kind, tokens, top_k, experts, busy, device):
    case = random_case(kind, experts, device, 64, 32)
    x, ids, weights = random_input(tokens, top_k, experts, device, 64)
    ids.fill_({"first": 0, "last": experts - 1, "middle": experts // 2}[busy])
    case.check(case.layer(x, ids, weights), x, ids, weights)


@every_format
@every_batch
def test_wrong_ids_add_nothing(kind, tokens, top_k, experts, device):
    case = random_case(kind, experts, device, 64, 32)
    x, ids, weights = random_input(tokens, top_k, experts, device, 64)
    wrong = torch.tensor(
        [-1, experts, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63)], device=device
    )
    skipped = torch.rand_like(weights) < 0.4
    ids = torch.where(skipped, wrong[torch.randint_like(ids, len(wrong))], ids)
    weights[skipped] = torch.nan
    case.check(case.layer(x, ids, weights), x, ids, weights)
    assert_same_bits(case.layer(x, torch.full_like(ids, -1), weights), torch.zeros_like(x))


@every_format
@every_batch
def test_an_expert_map_and_shared_experts(kind, tokens, top_k, experts, device):
    places = torch.randperm(2 * experts, device=device).int() - experts // 2  # Some are wrong.
    case = random_case(kind, experts + 2, device, 64, 32, expert_map=places, shared_experts=2)
    x, ids, weights = random_input(tokens, top_k, 2 * experts + 2, device, 64)
    case.check(case.layer(x, ids - 1, weights), x, ids - 1, weights)


@pytest.mark.parametrize("tokens", [2, 100, 1500])
@pytest.mark.parametrize("experts", [512, 1024])
def test_many_experts(tokens, experts, device):
    case = random_case("block", experts, device, 32, 16)
    inputs = random_input(tokens, 10, experts, device, 32)
    case.check(case.layer(*inputs), *inputs)


@pytest.mark.parametrize("kind", ["block", "awq"])
def test_several_popular_experts_among_many(kind, device):
    case = random_case(kind, 600, device, 32, 16)
    x, ids, weights = random_input(100, 10, 600, device, 32)
    # Some of these fall to one warp of the sort, and some to its second lap.
    ids[:, ::2] = torch.tensor([0, 12, 14, 500, 599], device=device)
    case.check(case.layer(x, ids, weights), x, ids, weights)


@every_format
@pytest.mark.parametrize("hidden", [144, 256, 640])
@pytest.mark.parametrize("intermediate", [176, 528, 1040])
def test_narrow_tiles_that_share_k(kind, hidden, intermediate, device):
    """With a map, the plan expects few busy experts. Here all are, so a CTA gets several items."""
    places = torch.arange(48, dtype=torch.int32, device=device) % 12
    case = random_case(kind, 12, device, hidden, intermediate, expert_map=places)
    x, _, weights = random_input(2, 6, 12, device, hidden)
    ids = torch.arange(12, device=device).view(2, 6)
    case.check(case.layer(x, ids, weights), x, ids, weights)


@pytest.mark.parametrize("counts", [(1, 32, 33, 64, 65), (1, 32, 33, 64, 65, 96, 97, 128, 129)])
def test_packed_tiles_of_every_width(counts, device, dtype):
    case = random_case("awq", len(counts), device, 384, 272)
    x, _, weights = random_input(sum(counts), 1, len(counts), device, 384, dtype=dtype)
    ids = torch.repeat_interleave(torch.tensor(counts, device=device))[:, None]
    case.check(case.layer(x, ids, weights), x, ids, weights)


@every_batch
@pytest.mark.parametrize("kind", ["block", "channel"])
def test_shards_that_cut_blocks(kind, tokens, top_k, experts, device):
    whole = random_case(kind, experts, device, 64, 400, power_of_two_scales=True)
    inputs = random_input(tokens, top_k, experts, device, 64)
    for start, stop in ((0, 192), (192, 384), (384, 400)):
        case = fp8_case(whole.layer.shard(start, 400).shard(0, stop - start))
        assert torch.equal(case.down, whole.down[:, :, start:stop])
        assert torch.equal(
            case.gate_up, whole.gate_up.unflatten(1, (2, -1))[:, :, start:stop].flatten(1, 2)
        )
        case.check(case.layer(*inputs), *inputs)


@pytest.mark.parametrize("tokens", [3, 40, 200])
@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
def test_groups_and_scales_of_4_bit_experts(tokens, group_size, scale_dtype, device, dtype):
    case = random_case(
        "awq", 4, device, weight_options={"group_size": group_size, "scale_dtype": scale_dtype}
    )
    inputs = random_input(tokens, 2, 4, device, dtype=dtype)
    case.check(case.layer(*inputs), *inputs)


@every_format
@every_batch
def test_nan_and_zeros_stay_in_their_token(kind, tokens, top_k, experts, device):
    layer = random_case(kind, experts, device, 64, 32).layer
    x, ids, weights = random_input(tokens + 2, top_k, experts, device, 64)
    clean = layer(x, ids, weights)
    x[0, 5], x[1] = torch.nan, 0
    out = layer(x, ids, weights)
    assert out[0].isnan().all()
    assert not out[1].any()
    assert_same_bits(out[2:], clean[2:])


@every_format
def test_strides_and_dtypes_change_no_bit(kind, device):
    layer = random_case(kind, 8, device).layer
    x, ids, weights = (tensor.unflatten(0, (2, 6)) for tensor in random_input(12, 2, 8, device))
    weights = weights.bfloat16()
    expected = layer(x, ids.contiguous(), weights.float())
    for view in strided_copies(x).values():
        assert_same_bits(layer(view, ids.long(), weights), expected)
    for view in strided_copies(weights.half()).values():
        assert_same_bits(layer(x, ids, view), expected)
    assert layer(x[:, :0], ids[:, :0], weights[:, :0]).shape == (2, 0, 272)


@every_batch
def test_strided_weights_and_a_guarded_output(tokens, top_k, experts, device):
    layer = random_case("block", experts, device).layer
    inputs = random_input(tokens, top_k, experts, device)

    def padded(tensor):
        _, rows, width = tensor.shape
        return Guarded(
            tensor.shape, tensor.dtype, device, ((rows + 1) * (width + 16), width + 16, 1)
        ).holding(tensor)

    out = Guarded((tokens, 272), torch.bfloat16, device, (280, 1))
    quantern.fp8_moe(*inputs, *map(padded, layer.state_dict().values()), out=out.tensor)
    assert_same_bits(out.tensor, layer(*inputs))
    out.assert_guards_intact()


@pytest.mark.gpu
@every_format
@every_batch
def test_chained_replays_follow_new_routing(kind, tokens, top_k, experts):
    layer = random_case(kind, experts, "cuda").layer

    def forward(x, chained):
        overlap = Overlap.CHAINED if chained else Overlap.NONE
        for _ in range(3):
            routing = quantern.route(x[:, :experts], top_k, renormalize=True, overlap=overlap)
            x = quantern.rms_norm(layer(x, *routing, overlap), overlap=overlap)
        return quantern.rms_norm(x)

    assert_chained_replays_equal_unchained(forward, random_input(tokens, top_k, experts, "cuda")[0])


def test_threads_and_streams_equal_serial(device):
    layer = random_case("block", 8, device).layer
    batches = [
        [random_input(tokens, 2, 8, device) for tokens in range(at, 200, 19)] for at in (1, 4)
    ]
    expected = tuple(tuple(layer(*inputs) for inputs in batch) for batch in batches)
    synchronize = getattr(torch, device).synchronize

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return tuple(layer(*inputs) for inputs in batch)

    synchronize()
    with ThreadPoolExecutor(2) as pool:
        results = tuple(pool.map(work, batches))
    synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64])
@only_hopper
def test_decoding_takes_two_gemms_and_a_sum(tokens):
    layer = random_case("block", 128, "cuda").layer
    inputs = random_input(tokens, 8, 128, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(*inputs)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100, 5000])
@only_hopper
def test_scratch_follows_the_pairs_and_not_the_experts(tokens):
    layer = random_case("block", 512, "cuda", 256, 128).layer
    inputs = random_input(tokens, 4, 512, "cuda", 256)
    assert peak_bytes(lambda: layer(*inputs)) < tokens * (4 * 1000 + 800) + 8000


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("kind", ["block", "awq"])
def test_pairs_past_2_to_the_31_values(kind):
    case = random_case(kind, 8, "cuda", 4096, 128)
    inputs = random_input(2**17 + 50, 4, 8, "cuda", 4096)
    case.check(case.layer(*inputs)[-200:], *(tensor[-200:] for tensor in inputs))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("tokens", [2, 4000])
def test_weights_past_2_to_the_31_values(tokens):
    case = random_case("block", 2, "cuda", 4096, 2048)
    stacked = (
        torch.cat([tensor.new_zeros(130, *tensor.shape[1:]), tensor])
        for tensor in case.layer.state_dict().values()
    )
    x, ids, weights = random_input(tokens, 2, 2, "cuda", 4096)
    case.check(quantern.fp8_moe(x, ids + 130, weights, *stacked), x, ids, weights)


@every_format
def test_compiles_once_for_any_number_of_tokens(kind, device):
    layer = random_case(kind, 8, device, 64, 32).layer

    def forward(x):
        return layer(x, *quantern.route(x[:, :8], 2, renormalize=True))

    torch.compiler.reset()
    compiled = torch.compile(forward, backend="quantern", fullgraph=True, dynamic=True)
    for tokens in (5, 2, 3, 7, 83):
        x = random_input(tokens, 2, 8, device, 64)[0]
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_same_bits(compiled(x), forward(x))


def test_schemas_and_fakes_tell_the_truth(device):
    fp8, packed = (random_case(kind, 4, device, 64, 32).layer for kind in ("block", "awq"))
    x = random_input(6, 2, 4, device, 64)[0].view(2, 3, 64)
    with Recorder() as recorder:
        routing = quantern.route(x[..., :4], 2)
        packed(fp8(x, *routing), *routing)
        out = quantern.fp8_moe(x, *routing, *fp8.state_dict().values(), out=torch.empty_like(x))
    assert len(recorder.calls) == 4
    for op, arguments in recorder.calls:
        out.zero_()
        assert_schema_and_fake_hold(op, arguments)

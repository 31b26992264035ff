import pytest
import torch

import quantern
from cards import only_hopper
from reference import FP8, assert_gemm
from scaled_cases import codes, scales
from tensors import Guarded, assert_same_bits, refuses, strided_copies, weights


def expert_weights(experts, channels, width, device):
    return [
        torch.stack(parts)
        for parts in zip(*(weights(channels, width, device) for _ in range(experts)), strict=True)
    ]


def tokens_of(shape, width, device):
    return codes((*shape, width), FP8, device), scales((*shape, -(-width // 128)), device)


def assert_rows(out, a, a_scale, weight, weight_scale, ids):
    for expert in range(len(weight)):
        rows = ids == expert
        error = assert_gemm(out[rows], a[rows], a_scale[rows], weight[expert], weight_scale[expert])
        assert error < 0.0019 or out[rows].numel() < 20000
    assert out[(ids < 0) | (ids >= len(weight))].isnan().all()


@pytest.mark.parametrize("counts", [[0, 130, 1, 0], [128, 0, 300, 257], [0, 0, 0, 5], [0, 0, 0, 0]])
@pytest.mark.parametrize("size", [(576, 272), (8, 16)])
def test_segments_padded_to_128_rows(counts, size, device, dtype):
    ids = [
        id_
        for expert, count in enumerate(counts)
        for id_ in [expert] * count + [-1] * (-count % 128)
    ]
    ids = torch.tensor(ids, dtype=torch.int32, device=device)
    operands = *tokens_of(ids.shape, size[1], device), *expert_weights(4, *size, device)
    operands[1][ids < 0] = torch.nan
    out = Guarded((len(ids), size[0]), dtype, device, (size[0] + 8, 1))
    quantern.grouped_gemm(*operands, ids, out=out.tensor)
    assert_rows(out.tensor, *operands, ids)
    out.assert_guards_intact()


@pytest.mark.parametrize(("rows", "experts"), [(1, 3), (70, 3), (1100, 60), (1100, 3)])
def test_rows_in_any_order(rows, experts, device):
    ids = torch.randint(-2, experts + 2, (rows, 2), device=device)[:, 0]
    operands = *tokens_of([rows], 272, device), *expert_weights(experts, 136, 272, device)
    out = Guarded((rows, 136), torch.bfloat16, device).tensor
    assert_rows(quantern.grouped_gemm(*operands, ids, out=out), *operands, ids)


@only_hopper
@pytest.mark.parametrize("rows", [1, 12, 20])
def test_few_rows_keep_products_far_below_the_largest(rows, device):
    a = torch.tensor([64.0, 64.0] + [0.125] * 126, device=device).repeat(rows, 1)
    weight = torch.tensor([64.0, -64.0] + [0.125] * 126, device=device).repeat(1, 8, 1)
    ones = torch.ones(rows, 1, device=device)
    ids = torch.zeros(rows, dtype=torch.int32, device=device)
    out = quantern.grouped_gemm(a.to(FP8), ones, weight.to(FP8), ones[None, :1], ids)
    assert (out == 126 / 64).all()


@pytest.mark.parametrize("expected_m", [0, 4])
@pytest.mark.parametrize("rows", [6, 100, 300])
def test_masked_rows_are_not_written(rows, expected_m, device, dtype):
    counts = torch.tensor(
        [0, rows, 1, -3, rows // 2 + 1, 2**31 - 1], dtype=torch.int32, device=device
    )
    a, a_scale = tokens_of((6, rows), 272, device)
    ids = torch.where(
        torch.arange(rows, device=device) < counts[:, None],
        torch.arange(6, device=device)[:, None],
        -1,
    )
    a_scale[ids < 0] = torch.nan
    operands = a, a_scale.mT.contiguous().mT, *expert_weights(6, 264, 272, device)
    out = Guarded((6, rows, 264), dtype, device)
    quantern.masked_grouped_gemm(*operands, counts, expected_m=expected_m, out=out.tensor)
    assert_rows(out.tensor, *operands, ids)
    out.assert_guards_intact()


@pytest.mark.usefixtures("batch_invariant")
def test_any_strides_give_the_bits_of_the_dense_gemm(device):
    a, a_scale = tokens_of((2, 6), 272, device)
    weight, weight_scale = expert_weights(2, 136, 272, device)
    expected = torch.stack(
        [
            quantern.block_fp8_gemm(*own)
            for own in zip(a, a_scale, weight, weight_scale, strict=True)
        ]
    )
    counts = torch.full((2,), 6, device=device)
    for views in zip(strided_copies(a).values(), strided_copies(a_scale).values(), strict=True):
        assert_same_bits(
            quantern.masked_grouped_gemm(*views, weight, weight_scale, counts), expected
        )


@pytest.mark.gpu
def test_a_graph_follows_new_counts():
    operands = *tokens_of((4, 400), 512, "cuda"), *expert_weights(4, 512, 512, "cuda")
    counts = torch.zeros(4, dtype=torch.int32, device="cuda")
    out = torch.empty(4, 400, 512, dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quantern.masked_grouped_gemm(*operands, counts, out=out)
    for _ in range(5):
        ids = torch.where(
            torch.arange(400).cuda() < counts.random_(401)[:, None],
            torch.arange(4).cuda()[:, None],
            -1,
        )
        out.fill_(torch.nan)
        graph.replay()
        assert_rows(out, *operands, ids)


@pytest.mark.gpu
@pytest.mark.large
def test_rows_past_2_to_the_31_values():
    rows, width = 2**19 + 200, 4096
    last, last_scale = tokens_of([200], width, "cuda")
    a, a_scale = last.new_empty(rows, width), last_scale.new_empty(rows, 32)
    a[-200:], a_scale[-200:] = last, last_scale
    weight = expert_weights(2, 4096, width, "cuda")
    ids = torch.full((rows,), -1, device="cuda")
    ids[-200:].random_(2)
    assert_rows(
        quantern.grouped_gemm(a, a_scale, *weight, ids)[-200:],
        last,
        last_scale,
        *weight,
        ids[-200:],
    )


def test_compiles(device):
    operands = (
        *tokens_of([9], 32, device),
        *expert_weights(3, 16, 32, device),
        torch.arange(9, device=device) % 3,
    )
    compiled = torch.compile(quantern.grouped_gemm, fullgraph=True)
    assert_same_bits(compiled(*operands), quantern.grouped_gemm(*operands))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda a: a[:, :16], "a has shape [5, 16], expected [5, 32]"),
        (0, lambda a: a[None], "a has shape [1, 5, 32], expected 2 dimensions"),
        (1, lambda scale: scale[:4], "a_scale has shape [4, 1], expected [5, 1]"),
        (
            2,
            lambda weight: weight[:, :12],
            "weight has shape [3, 12, 32], expected 1 to 1024 experts",
        ),
        (
            3,
            lambda scale: scale.expand(3, 16, 1),
            "weight_scale has shape [3, 16, 1], expected [3, 1, 1]",
        ),
        (4, lambda ids: ids.float(), "expert_ids has dtype float32, expected int32 or int64"),
        (4, lambda ids: ids[:3], "expert_ids has shape [3], expected [5]"),
    ],
)
def test_refusals(index, change, message, device):
    operands = [
        *tokens_of([5], 32, device),
        *expert_weights(3, 16, 32, device),
        torch.zeros(5, dtype=torch.int32, device=device),
    ]
    operands[index] = change(operands[index])
    out = Guarded((5, 16), torch.bfloat16, device)
    with refuses(message):
        quantern.grouped_gemm(*operands, out=out.tensor)
    out.assert_unwritten()

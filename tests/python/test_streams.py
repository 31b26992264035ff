"""Streams, graphs and threads. tests/cpp/overlap_test.cu has the races with foreign kernels."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch

import quantern
from quantern import Overlap
from quantern.nn import Fp8BlockLinear
from reference import assert_linear
from tensors import activations, assert_chained_replays_equal_unchained, assert_same_bits, weights

TOKENS = [1, 16, 32, 64, 300]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_runs_on_the_current_stream(tokens):
    source, weight = activations(tokens, 2048, device="cuda"), weights(512, 2048, "cuda")
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = quantern.block_fp8_linear(x.copy_(source), *weight)
    torch.cuda.synchronize()
    assert_linear(out, source, *weight)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
def test_graph_follows_new_inputs_and_reloaded_weights(tokens):
    layer = Fp8BlockLinear(4096, 2112, device="cuda")
    x = activations(tokens, 4096, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    for _ in range(3):
        weight, scales = weights(2112, 4096, "cuda")
        layer.load_state_dict({"weight": weight, "weight_scale_inv": scales})
        x.normal_()
        graph.replay()
        assert_same_bits(out, layer(x))
        assert_linear(out, x, weight, scales)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [*TOKENS, 4, 256, 2048])
def test_chained_equals_unchained(tokens):
    """Each layer reads the last one's output, and the allocator reuses their buffers."""
    widths = [2048, 576, 7168, 1536, 4096, 4096, 2048]
    layers = [weights(n, k, "cuda") for k, n in pairwise(widths)]

    def forward(x, chained):
        for index, weight in enumerate(layers):
            early = Overlap.CHAINED if index + 1 < len(layers) else Overlap.EARLY_WEIGHTS
            overlap = early if chained else Overlap.NONE
            if index % 3 == 2:
                a = quantern.quantize_group_fp8(x, overlap=overlap)
                x = quantern.block_fp8_gemm(*a, *weight, overlap=overlap)
            else:
                x = quantern.block_fp8_linear(x, *weight, overlap=overlap)
        return x

    assert_chained_replays_equal_unchained(forward, activations(tokens, widths[0], device="cuda"))


def test_threads_equal_serial(device):
    weight = weights(576, 1024, device)
    inputs = [[activations(m, 1024, device=device) for m in range(at, 200, 9)] for at in (1, 4)]
    expected = [tuple(quantern.block_fp8_linear(x, *weight) for x in batch) for batch in inputs]

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return tuple(quantern.block_fp8_linear(x, *weight) for x in batch)

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        results = tuple(pool.map(work, inputs))
    if device == "cuda":
        torch.cuda.synchronize()
    assert_same_bits(results, tuple(expected))


@pytest.mark.gpu
def test_first_cuda_call_of_a_thread():
    x, weight = activations(1, 256, device="cuda"), weights(64, 256, "cuda")
    out = x.new_empty(1, 64)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(quantern.block_fp8_linear, x, *weight, out=out).result()
    assert_linear(out, x, *weight)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 300, 2048])
def test_chained_row_ops_equal_unchained(tokens):
    """Counts, the residual and a tensor's scale all change from one replay to the next."""
    norm_weight = activations(4096, device="cuda")
    gate_up, down = weights(3072, 4096, "cuda"), weights(4096, 1536, "cuda")
    groups = quantern.PerGroup()

    def forward(x, residual, counts, overlap):
        gemm = partial(quantern.block_fp8_gemm, overlap=overlap)
        for _ in range(2):
            a = quantern.rms_norm(
                x, norm_weight, residual=residual, quantizer=groups, overlap=overlap
            )
            x = gemm(
                *quantern.silu_mul(gemm(*a, *gate_up), quantizer=groups, overlap=overlap), *down
            )
            quantern.hadamard(x, out=x, overlap=overlap)
            a = quantern.quantize_rows(x, quantern.PerTensor(), overlap=overlap)
            x = quantern.dequantize(*a, overlap=overlap)
        quantern.gelu_mul(x[None], counts=counts, out=residual[None, :, :2048], overlap=overlap)
        return quantern.rms_norm(x, residual=residual), residual

    x, residual = (activations(tokens, 4096, device="cuda") for _ in range(2))
    counts = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(x, residual, counts, Overlap.CHAINED)
    for _ in range(100):
        twin = residual.normal_().clone()
        x.normal_()
        counts.random_(0, tokens + 1)
        graph.replay()
        assert_same_bits(out, forward(x, twin, counts, Overlap.NONE))
    assert out[0].isfinite().all()

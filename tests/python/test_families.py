"""What holds for every family: under threads, replays, forks, failures and autograd."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import quantern
from family_cases import FAMILIES, WIDTH
from tensors import activations, assert_same_bits, bits, refuses, resident_bytes


@pytest.mark.parametrize("name", FAMILIES)
def test_batch_invariance_from_1_to_4096_tokens(device, batch_invariant, name):
    most = 4096 if device == "cuda" else 40
    layer, x = FAMILIES[name](device), activations(most, WIDTH, device=device)
    whole = layer(x)
    steps = [2**power + step for power in range(4, 12) for step in (0, 1)]
    for tokens in (count for count in (*range(1, 10), 24, 100, 1000, *steps) if count < most):
        assert_same_bits(layer(x[-tokens:]), whole[-tokens:])


def test_eight_threads_on_eight_streams_beside_a_crowding_kernel(device):
    on_gpu = device == "cuda"
    layers = [make(device) for make in FAMILIES.values()]
    counts = [range(first, 400, 23) if on_gpu else [first] for first in range(1, 9)]
    inputs = [[activations(count, WIDTH, device=device) for count in own] for own in counts]

    def work(batch, stream=None):
        with torch.cuda.stream(stream) if stream else nullcontext():
            return tuple(layer(x) for x in batch for layer in layers)

    expected = tuple(map(work, inputs))
    streams = [torch.cuda.Stream() if on_gpu else None for _ in inputs]
    if on_gpu:
        torch.cuda.synchronize()
        tall, square = (torch.ones(rows, 2048, device=device).double() for rows in (512, 2048))
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3000):  # Each holds about half of the SMs.
                tall @ square
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = tuple(pool.map(work, inputs, streams))
    if on_gpu:
        torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
@pytest.mark.large
def test_100000_replays_of_every_family():
    layers = [make("cuda") for make in FAMILIES.values()]
    inputs = torch.stack([activations(3, WIDTH, device="cuda") for _ in range(7)])

    def run(x):
        return torch.cat([bits(layer(x)).flatten() for layer in layers])

    expected, counters = torch.stack([run(x) for x in inputs]), torch.zeros(2, device="cuda").long()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        index = counters[:1] % len(inputs)
        counters[1] += (run(inputs[index][0]) != expected[index]).sum()
        counters[0] += 1
    for _ in range(100_000):
        graph.replay()
    assert counters.tolist() == [100_000, 0]


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_keep_no_memory(device, name):
    layer, x = (
        FAMILIES[name](device),
        activations(1 if device == "cuda" else 0, WIDTH, device=device),
    )
    for _ in range(2):
        before = resident_bytes(), torch.cuda.memory_allocated()
        for _ in range(5000):
            layer(x)
    assert resident_bytes() - before[0] < 200_000
    assert torch.cuda.memory_allocated() == before[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_running_out_of_memory_and_going_on(name):
    layer, x = FAMILIES[name]("cuda"), activations(1, WIDTH, device="cuda").expand(2**17, -1)
    expected = layer(x[:70])
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**24) / total)
    try:
        with pytest.raises(RuntimeError, match="out of memory"):
            layer(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == before
    assert_same_bits(layer(x[:70]), expected)


FORK = """
import os, sys, torch, quantern
if (child := os.fork()) == 0:
    x = torch.ones(300, 256, dtype=torch.bfloat16, device=sys.argv[1])
    os._exit(int(not (quantern.linear(x, x) == 256).all()))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_import_and_then_fork(device):
    assert subprocess.run([sys.executable, "-c", FORK, device], timeout=120).returncode == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_asking_for_a_gradient_is_an_error(device, name):
    layer, x = FAMILIES[name](device), activations(3, WIDTH, device=device)
    expected = layer(x)
    out = layer(x.requires_grad_())
    assert_same_bits(out.detach(), expected)
    with refuses("has no gradient"):
        (out.float().sum() + x.sum()).backward()


@pytest.mark.parametrize("backend", [None, "quantern"])
def test_also_through_weights_outputs_and_compiled_code(device, backend):
    x, weight = activations(3, WIDTH, device=device), activations(WIDTH, device=device)
    layer, weight = FAMILIES["block FP8"](device), torch.nn.Parameter(weight)
    fused = quantern.nn.FusedSequence(layer)
    for run in (
        lambda: layer(quantern.rms_norm(x, weight)),
        lambda: fused(x * weight),
        lambda: quantern.rms_norm(x, weight, out=torch.empty_like(x)),
    ):
        out = (torch.compile(run, backend=backend) if backend else run)()
        with refuses("has no gradient"):
            (out.float().sum() + weight.sum()).backward()


def test_a_parameter_does_not_stop_writes_to_parts_of_a_tensor(device):
    x, weight = activations(3, WIDTH, device=device), torch.ones(WIDTH, device=device)
    for part in (x.new_empty(6, WIDTH).chunk(2)[1], x.new_empty(6, WIDTH)[3:]):
        quantern.rms_norm(x, torch.nn.Parameter(weight), out=part)
        assert_same_bits((part + 0).detach(), quantern.rms_norm(x))

"""Seeded random calls of every op. `--stress N` runs N of each, where the default is a sample."""

import random

import pytest
import torch

import quantern
from schemas import Recorder, assert_passes_opcheck
from stress_cases import CASES, Draw, experts, mla
from tensors import activations, weights

SHARDS = 8


def run_case(case, seed, device):
    torch.default_generator.manual_seed(seed)
    draw = Draw(random.Random(f"{case.__name__} {seed}"), device)
    case(draw)
    draw.check_guards()


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("case", CASES)
def test_random_calls(request, device, case, shard):
    failures = {}
    for seed in range(shard, request.config.getoption("stress"), SHARDS):
        try:
            run_case(case, seed, device)
        except AssertionError as error:
            failures[seed] = error
    if failures:
        raise AssertionError(f"seeds {list(failures)} fail") from next(iter(failures.values()))


def test_mla_keeps_softmax_weights_that_are_subnormal_in_fp16(device):
    run_case(mla, 278, device)


@pytest.mark.parametrize("seed", [906, 1476])
def test_narrow_experts_whose_hidden_codes_flip_with_inexact_sums(device, seed):
    run_case(experts, seed, device)


def _chain(draw):
    layer = quantern.nn.Fp8BlockLinear.from_quantized(*weights(128, 128, draw.device))
    quantern.nn.FusedSequence(layer, layer)(activations(3, 128, device=draw.device))


def _worth_checking(arguments):
    tensors = [value for value in arguments if torch.is_tensor(value)]
    return all(tensor.numel() > 0 and 0 not in tensor.stride() for tensor in tensors)


def test_every_op_passes_opcheck(device):
    calls = {}
    for seed in range(30):
        with Recorder() as recorder:
            for case in (*CASES, _chain):
                run_case(case, seed, device)
        calls |= {op: given for op, given in recorder.calls if _worth_checking(given)}
    names = (
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("quantern::")
    )
    assert {op.name() for op in calls} >= set(names) - {
        "quantern::gpu_architectures",  # These have no tensors, or no result.
        "quantern::packed_rows",
        "quantern::no_gradient",
    }
    for op, arguments in calls.items():
        assert_passes_opcheck(op, arguments)

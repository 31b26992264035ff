"""GEMMs whose first channels have a launch of their own. plan_test.cpp shows that these do."""

import pytest
import torch

import quantern
import scaled_cases
import weight_cases
from reference import assert_linear
from tensors import Guarded, activations, assert_chained_replays_equal_unchained, weights

pytestmark = pytest.mark.gpu

TOKENS, CHANNELS, WIDTH = 1000, 6432, 6144


def block_fp8():
    weight = weights(CHANNELS, WIDTH, "cuda")
    return (
        lambda x, bias, **options: quantern.block_fp8_linear(x, *weight, bias, **options),
        lambda out, x, bias: assert_linear(out, x, *weight, bias),
    )


def scaled(dtype):
    gemm = scaled_cases.random_gemm(TOKENS, CHANNELS, WIDTH, "cuda", dtype, zero_points=True)
    return (
        lambda _, bias, **options: gemm.run(bias, **options),
        lambda out, _, bias: gemm.check(out, bias),
    )


def unquantized():
    weight = activations(CHANNELS, WIDTH, device="cuda")
    return (
        lambda x, bias, **options: quantern.linear(x, weight, bias, **options),
        lambda out, x, bias: scaled_cases.assert_product(out, x, weight, bias),
    )


def weight_only(direct=False, **form):
    weight = weight_cases.random_weight(CHANNELS, WIDTH, "cuda", **form)
    op = quantern.awq_linear if direct else quantern.weight_only_linear
    stored = weight_cases.awq_tensors(weight).values() if direct else [weight.packed()]
    return (
        lambda x, bias, **options: op(x, *stored, bias, **options),
        lambda out, x, bias: weight_cases.assert_product(out, x, weight.values(), bias),
    )


KINDS = {
    "block FP8": block_fp8,
    "FP8": lambda: scaled(torch.float8_e4m3fn),
    "INT8": lambda: scaled(torch.int8),
    "BF16": unquantized,
    "act-order": lambda: weight_only(act_order=True),
    "8-bit": lambda: weight_only(code="int8", group_size=-1, zero_points=False),
    "AWQ": lambda: weight_only(direct=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pad", [0, 1])
def test_both_launches_write_their_channels(kind, pad):
    run, check = KINDS[kind]()
    x, bias = activations(TOKENS, WIDTH, device="cuda"), activations(CHANNELS, device="cuda")
    out = Guarded((TOKENS, CHANNELS), x.dtype, "cuda", (CHANNELS + pad, 1))
    run(x, bias, out=out.tensor)
    out.assert_guards_intact()
    check(out.tensor, x, bias)


@pytest.mark.parametrize("kind", ["block FP8", "BF16", "AWQ"])
def test_the_next_call_waits_for_both(kind):
    run, _ = KINDS[kind]()

    def forward(x, chained):
        overlap = quantern.Overlap.CHAINED if chained else quantern.Overlap.NONE
        for _ in range(3):
            x = run(x, None, overlap=overlap)[:, :WIDTH]
        return x

    assert_chained_replays_equal_unchained(forward, activations(TOKENS, WIDTH, device="cuda"))

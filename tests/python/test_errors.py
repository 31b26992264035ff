"""Bad arguments are named, and nothing is written."""

import pytest
import torch

import quantern
from reference import FP8
from tensors import Guarded, activations, assert_same_bits, refuses, weights


def changed(name, change):
    return lambda arguments: {name: change(arguments[name])}


SHARED_FAULTS = {
    "weight has dtype bfloat16, expected float8_e4m3fn": changed("weight", torch.Tensor.bfloat16),
    "weight has dtype Bool, expected": changed("weight", lambda w: w.view(torch.bool)),
    "weight has shape [1, 384, 256], expected 2 dimensions": changed("weight", lambda w: w[None]),
    "weight has 250 columns, expected a positive multiple": changed("weight", lambda w: w[:, :250]),
    "rows must be dense, and 16-byte aligned on a GPU": changed(
        "weight", lambda w: w.T.contiguous().T
    ),
    "weight_scale has shape [2, 3], expected [3, 2]": changed("weight_scale", torch.t),
    "weight_scale has dtype float16, expected float32": changed("weight_scale", torch.Tensor.half),
    "weight_scale has 0 dimensions": changed("weight_scale", torch.sum),
    "bias has shape [383], expected [384]": changed("bias", lambda bias: bias[1:]),
    "bias has dtype float32, expected bfloat16": changed("bias", torch.Tensor.float),
    "out has shape [3, 384], expected [4, 384]": changed("out", lambda out: out[1:]),
    "must not overlap each other": changed("out", lambda out: out[:1].expand(4, -1)),
    "must be dense and evenly spaced": changed("out", lambda out: out.view(384, 4).T),
    "out overlaps bias": lambda arguments: {"bias": arguments["out"][2]},
    "n_offset is 128, expected 0 to 127": lambda _: {"n_offset": 128},
    "k_offset is 8, expected a multiple of 16 from 0 to 112": lambda _: {"k_offset": 8},
    "weight_scale has shape [3, 2], expected [3, 3]": lambda _: {"k_offset": 16},
    "overlap is 1, expected a quantern.Overlap": lambda _: {"overlap": 1},
}
LINEAR_FAULTS = SHARED_FAULTS | {
    "x has dtype float32, expected bfloat16 or float16": changed("x", torch.Tensor.float),
    "x has shape [4, 128], expected [4, 256]": changed("x", lambda x: x[:, :128]),
    "out has dtype bfloat16, expected float16": changed("x", torch.Tensor.half),
    "out overlaps x": lambda arguments: {"x": arguments["out"][:, 128:]},
    "expected 0 to 2^30 rows": changed("x", lambda x: x[:1].expand(2**31, -1)),
}
GEMM_FAULTS = SHARED_FAULTS | {
    "a has dtype bfloat16, expected float8_e4m3fn": changed("a", torch.Tensor.bfloat16),
    "a_scale has shape [2, 4], expected [4, 2]": changed("a_scale", torch.t),
    "out_dtype is torch.float32": lambda _: {"out_dtype": torch.float32},
    "out has dtype torch.bfloat16, expected out_dtype": lambda _: {"out_dtype": torch.float16},
}


def check_refusal(op, inputs, fault, message, device):
    out = Guarded((4, 384), torch.bfloat16, device)
    weight, weight_scale = weights(384, 256, device)
    bias = torch.zeros(384, dtype=torch.bfloat16, device=device)
    arguments = dict(inputs, weight=weight, weight_scale=weight_scale, bias=bias, out=out.tensor)
    with refuses(message):
        op(**arguments | fault(arguments))
    out.assert_unwritten()


@pytest.mark.parametrize("message", LINEAR_FAULTS)
def test_linear(device, message):
    inputs = {"x": activations(4, 256, device=device)}
    check_refusal(quantern.block_fp8_linear, inputs, LINEAR_FAULTS[message], message, device)


@pytest.mark.parametrize("message", GEMM_FAULTS)
def test_gemm(device, message):
    a, a_scale = quantern.quantize_group_fp8(activations(4, 256, device=device))
    inputs = {"a": a, "a_scale": a_scale}
    check_refusal(quantern.block_fp8_gemm, inputs, GEMM_FAULTS[message], message, device)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("group_size is 32, expected 64 or 128", {"group_size": 32}),
        ("group_size is 0", {"group_size": 0}),
        ("offset is 64, expected a multiple of 16 from 0 to 48", {"group_size": 64, "offset": 64}),
        ("offset is -16", {"offset": -16}),
        ("scale_layout is 'rows', expected one of row", {"scale_layout": "rows"}),
    ],
)
def test_quantizer_options(device, message, options):
    with refuses(message):
        quantern.quantize_group_fp8(activations(4, 256, device=device), **options)


def test_quantizer_outputs(device):
    x = activations(4, 256, device=device)
    original = x.clone()
    codes, scales = Guarded(x.shape, FP8, device), Guarded((4, 2), torch.float32, device)
    with refuses("scales has shape [4, 2], expected [4, 4]"):
        quantern.quantize_group_fp8(x, 64, out=(codes.tensor, scales.tensor))
    with refuses("codes overlaps x"):
        quantern.quantize_group_fp8(x, out=(x.view(FP8)[:, :256], scales.tensor))
    with refuses("codes overlaps scales"):
        quantern.quantize_group_fp8(x, out=(codes.tensor, codes.tensor.view(torch.float32)[:, :2]))
    with refuses("weight has shape [1, 4, 256], expected 2 dimensions"):
        quantern.quantize_block_fp8(x[None])
    codes.assert_unwritten()
    scales.assert_unwritten()
    assert_same_bits(x, original)


def test_input_past_the_limits_is_refused_before_any_allocation(device):
    x = activations(1, 256, device=device).expand(2**40, -1)
    with refuses("expected 0 to 2^30 rows"):
        quantern.block_fp8_linear(x, *weights(8, 256, device))
    with refuses("expected 0 to 2^30 rows"):
        quantern.quantize_group_fp8(x)


def test_weight_left_on_the_meta_device(device):
    with refuses("meta, expected one device"):
        quantern.block_fp8_linear(activations(4, 256, device=device), *weights(8, 256, "meta"))


@pytest.mark.gpu
def test_mixed_devices():
    with refuses("weight is on cpu, expected cuda:0 like x"):
        quantern.block_fp8_linear(activations(4, 256, device="cuda"), *weights(8, 256, "cpu"))
    with refuses("weight is on cuda:0, expected cpu like x"):
        quantern.block_fp8_linear(activations(4, 256, device="cpu"), *weights(8, 256, "cuda"))

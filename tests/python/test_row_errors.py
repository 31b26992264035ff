"""Bad arguments of the row ops are named, and nothing is written."""

import pytest
import torch

import quantern
from quantern import PerGroup, PerTensor, PerToken, Static
from reference import FP8
from tensors import Guarded, activations, assert_same_bits, refuses


def ones(x, *shape, dtype=torch.float32):
    return x.new_ones(shape, dtype=dtype)


# Each takes x [4, 256] and an output like it.
PROLOGUE_FAULTS = {
    "x has dtype int8, expected bfloat16 or float16 or float32": lambda x, out: quantern.rms_norm(
        x.to(torch.int8), out=out
    ),
    "x has 0 dimensions": lambda x, out: quantern.rms_norm(x[0, 0], residual=out),
    "weight has shape [255], expected [256]": lambda x, out: quantern.rms_norm(
        x, x[0, 1:], out=out
    ),
    "weight has dtype float16, expected bfloat16 or float32": lambda x, out: quantern.rms_norm(
        x, x[0].half(), out=out
    ),
    "eps is -1, expected a finite number": lambda x, out: quantern.rms_norm(x, eps=-1, out=out),
    "eps is nan": lambda x, out: quantern.rms_norm(x, eps=torch.nan, residual=out),
    "residual has shape [3, 256], expected [4, 256]": lambda x, out: quantern.rms_norm(
        x, residual=out[1:]
    ),
    "residual has dtype bfloat16, expected float16": lambda x, out: quantern.rms_norm(
        x.half(), residual=out
    ),
    "residual overlaps x": lambda x, out: quantern.rms_norm(x, residual=x, out=out),
    "out overlaps residual": lambda x, out: quantern.rms_norm(x, residual=out, out=out),
    "x overlaps weight": lambda x, out: quantern.rms_norm(x, x[0], out=x),
    "out overlaps x": lambda x, out: quantern.hadamard(x[1:], out=x[:-1]),
    "must not overlap each other": lambda x, out: quantern.hadamard(x, out=out[:1].expand(4, -1)),
    "out has shape [4, 256], expected [4, 128]": lambda x, out: quantern.silu_mul(x, out=out),
    "out has dtype bfloat16, expected float32": lambda x, out: quantern.hadamard(
        x.float(), out=out
    ),
    "out has 2 tensors, expected values": lambda x, out: quantern.hadamard(x, out=(out, out)),
    "x has 255 columns, expected an even number": lambda x, out: quantern.silu_mul(x[:, 1:]),
    "up has shape [4, 128], expected [4, 256]": lambda x, out: quantern.silu_mul(
        x, up=x[:, :128], out=out
    ),
    "approximate is 'erf'": lambda x, out: quantern.gelu_mul(x, "erf"),
    "x, with counts, has shape [4, 256], expected 3 dimensions": lambda x, out: quantern.silu_mul(
        x, counts=ones(x, 4).int(), quantizer=PerGroup()
    ),
    "counts has shape [4], expected [1]": lambda x, out: quantern.silu_mul(
        x[None], counts=ones(x, 4).int()
    ),
    "counts has dtype float32, expected int32": lambda x, out: quantern.silu_mul(
        x[None], counts=ones(x, 1)
    ),
    "block_size is 36, expected 1, 12, 20 or 28 times a power of two": lambda x, out: (
        quantern.hadamard(x, 36, out=out)
    ),
    "block_size is 1,": lambda x, out: quantern.hadamard(x, 1, out=out),
    "block_size is 65536,": lambda x, out: quantern.hadamard(x, 65536, out=out),
    "block_size, the width of x, is 100,": lambda x, out: quantern.hadamard(x[:, :100]),
    "x has 256 columns, expected a multiple of block_size, 12": lambda x, out: quantern.hadamard(
        x, 12, out=out
    ),
    "scale is inf": lambda x, out: quantern.hadamard(x, scale=torch.inf, out=out),
    "cannot follow a prologue": lambda x, out: quantern.rms_norm(
        x, residual=out, quantizer=PerTensor()
    ),
    "offset is 16, expected 0": lambda x, out: quantern.rms_norm(
        x, residual=out, quantizer=PerGroup(offset=16)
    ),
    "overlap is 1, expected a quantern.Overlap": lambda x, out: quantern.hadamard(x, overlap=1),
}

# Each makes a quantizer for x [4, 256].
QUANTIZER_FAULTS = {
    "quantizer is 'fp8', expected one such as PerGroup(128)": lambda x: "fp8",
    "dtype is torch.uint8, expected": lambda x: PerToken(torch.uint8),
    "expected torch.int8 with zero_points": lambda x: PerToken(zero_points=True),
    "scale_ub is 3.0, expected a tensor": lambda x: PerToken(scale_ub=3.0),
    "scale_ub has shape [4], expected [1]": lambda x: PerToken(scale_ub=ones(x, 4)),
    "scale_ub has dtype bfloat16, expected float32": lambda x: PerToken(scale_ub=x[0, 0]),
    "without zero points": lambda x: PerToken(torch.int8, zero_points=True, scale_ub=ones(x, 1)),
    "scales is 0.5, expected a tensor": lambda x: Static(0.5),
    "scales has dtype bfloat16, expected float32": lambda x: Static(x[0, 0]),
    "scales is 4 by 2, expected 1 or 4 by 1 or 256, or a group_shape": lambda x: Static(
        ones(x, 4, 2)
    ),
    "scales is 1 by 4": lambda x: Static(ones(x, 4)),
    "scales has shape [2, 4], expected [4, 2]": lambda x: Static(
        ones(x, 2, 4), group_shape=(1, 128)
    ),
    "packed scales need a group_shape": lambda x: Static(ones(x, 4, 1).int()),
    "group_shape is (0, 0)": lambda x: Static(ones(x, 1), group_shape=(0, 0)),
    "group_shape has -2 columns": lambda x: Static(ones(x, 1), group_shape=(1, -2)),
    "zero_points has shape [1], expected [4, 1]": lambda x: Static(
        ones(x, 4, 1), torch.int8, zero_points=ones(x, 1).int()
    ),
}


@pytest.mark.parametrize("message", PROLOGUE_FAULTS)
def test_prologues(device, message):
    x = activations(4, 256, device=device)
    original, out = x.clone(), Guarded(x.shape, x.dtype, device)
    with refuses(message):
        PROLOGUE_FAULTS[message](x, out.tensor)
    out.assert_unwritten()
    assert_same_bits(x, original)


@pytest.mark.parametrize("message", QUANTIZER_FAULTS)
def test_quantizers(device, message):
    x = activations(4, 256, device=device)
    residual = Guarded(x.shape, x.dtype, device)
    with refuses(message):
        quantern.rms_norm(x, residual=residual.tensor, quantizer=QUANTIZER_FAULTS[message](x))
    residual.assert_unwritten()


def test_outputs_must_fit_the_quantizer(device):
    x = activations(4, 256, device=device)
    codes, scales = Guarded(x.shape, FP8, device), Guarded((4, 1), torch.float32, device)
    with refuses("out has 1 tensors, expected codes, scales"):
        quantern.quantize_rows(x, PerToken(), out=codes.tensor)
    with refuses("codes has dtype torch.float8_e4m3fn, expected the quantizer's torch.int8"):
        quantern.quantize_rows(x, PerToken(torch.int8), out=(codes.tensor, scales.tensor))
    with refuses("scales has dtype torch.float32, expected the quantizer's torch.int32"):
        quantern.quantize_rows(
            x, PerGroup(scale_layout="packed"), out=(codes.tensor, scales.tensor)
        )
    codes.assert_unwritten()
    scales.assert_unwritten()


def test_dequantize(device):
    codes, scales = quantern.quantize_block_fp8(activations(200, 256, device=device))
    with refuses("scales is 2 by 2, expected 1 or 200 by 1 or 256, or a group_shape"):
        quantern.dequantize(codes, scales)
    with refuses("zero_points is given with float8_e4m3fn codes"):
        quantern.dequantize(codes, scales, scales.int(), group_shape=(128, 128))
    with refuses("dtype is torch.float64"):
        quantern.dequantize(codes, scales, dtype=torch.float64)
    with refuses("offset is 128, expected a multiple of 16 from 0 to 112"):
        quantern.dequantize(codes, scales, group_shape=(128, 128), offset=128)


def test_weight_left_on_the_meta_device(device):
    with refuses("meta, expected one device"):
        quantern.rms_norm(activations(4, 256, device=device), torch.ones(256, device="meta"))


@pytest.mark.gpu
def test_scale_left_on_the_cpu():
    with refuses("scales is on cpu, expected cuda:0 like x"):
        quantern.quantize_rows(activations(4, 256, device="cuda"), Static(torch.tensor(1.0)))

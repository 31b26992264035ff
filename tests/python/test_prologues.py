"""The prologues alone, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import prologue_reference as reference
import quantern
from cards import LARGEST_HADAMARD
from prologue_reference import assert_within
from row_cases import PROLOGUES, prologue_case, quantizer_case
from tensors import Guarded, activations, assert_same_bits, bits, refuses, strided_copies

WIDTHS = st.integers(0, 700) | st.sampled_from([128, 1536, 4096, 7168, 18432, 40_001])
GATES = {
    "silu": quantern.silu_mul,
    "gelu": quantern.gelu_mul,
    "gelu_tanh": lambda x, **options: quantern.gelu_mul(x, "tanh", **options),
}
HADAMARD_BLOCKS = [m << k for m in (1, 12, 20, 28) for k in range(16) if 2 <= m << k <= 32768]


@given(
    rows=st.integers(0, 20),
    width=WIDTHS,
    weight_kind=st.sampled_from(["none", "own", "fp32"]),
    unit_offset=st.booleans(),
    adds=st.booleans(),
    eps=st.sampled_from([0, 1e-6, 0.5]),
    misalignment=st.sampled_from([0, 0, 1]),
)
def test_rms_norm(
    device, any_dtype, rows, width, weight_kind, unit_offset, adds, eps, misalignment
):
    x = activations(rows, width, device=device, dtype=any_dtype)
    weight = torch.randn(width, device=device)
    weight = {"none": None, "own": weight.to(any_dtype), "fp32": weight}[weight_kind]
    out, residual = (Guarded(x.shape, any_dtype, device, None, misalignment) for _ in range(2))
    residual.holding(torch.randn_like(x))
    summed = (x.double() + residual.tensor.double()).float().to(any_dtype) if adds else x
    options = {"residual": residual.tensor if adds else None, "unit_offset": unit_offset}
    quantern.rms_norm(x, weight, eps, out=out.tensor, **options)
    assert_within(out.tensor, *reference.rms_norm(summed, weight, eps, unit_offset))
    if adds:
        assert_same_bits(residual.tensor, summed)
    out.assert_guards_intact()
    residual.assert_guards_intact()


def test_rms_norm_rounds_before_its_weight(device, dtype):
    x, weight = (activations(*shape, device=device, dtype=dtype) for shape in [(8, 512), (512,)])
    assert_same_bits(quantern.rms_norm(x, weight), quantern.rms_norm(x) * weight)
    assert_same_bits(quantern.rms_norm(x, weight.float()), quantern.rms_norm(x) * weight)


def test_rms_norm_can_round_once(device, dtype):
    x, weight = (activations(*shape, device=device, dtype=dtype) for shape in [(8, 512), (512,)])
    expected = reference.rms_norm(x, weight.double() - 1, unit_offset=True)
    assert_within(quantern.rms_norm(x, weight, round_once=True), *expected)


def test_rms_norm_of_zeros_is_zero(device):
    assert not bits(quantern.rms_norm(torch.zeros(2, 256, device=device))).any()


@pytest.mark.parametrize("width", [512, 1001, 40_960])
def test_add_rms_norm_in_place(device, dtype, width):
    x, residual = (activations(3, width, device=device, dtype=dtype) for _ in range(2))
    expected = quantern.rms_norm(x + residual), x + residual
    quantern.rms_norm(x, residual=residual, out=x)
    assert_same_bits((x, residual), expected)


@given(name=st.sampled_from(list(GATES)), rows=st.integers(0, 20), width=WIDTHS)
def test_gates(device, any_dtype, name, rows, width):
    x = activations(rows, 2 * width, device=device, dtype=any_dtype)
    out = Guarded((rows, width), any_dtype, device)
    GATES[name](x, out=out.tensor)
    assert_within(out.tensor, *reference.gated(x, name))
    assert_same_bits(GATES[name](x[:, :width], up=x[:, width:].clone()), out.tensor)
    out.assert_guards_intact()


@pytest.mark.parametrize("name", GATES)
def test_gates_at_every_finite_value(device, dtype, name):
    gates = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    gates = gates[gates.isfinite()]
    x = torch.cat([gates, torch.ones_like(gates)])
    assert_within(GATES[name](x), *reference.gated(x, name))


def test_gelu_across_fp32(device):
    # Every 1021st pattern of bits: a prime, so that the low ones vary.
    gates = torch.arange(-(2**31), 2**31, 1021, device=device).int().view(torch.float32)
    gates = gates[gates.isfinite()]
    x = torch.cat([gates, torch.ones_like(gates)])
    assert_within(quantern.gelu_mul(x), *reference.gated(x, "gelu"))


@pytest.mark.parametrize("name", [None, "group", "token", "group 64 int8 zero points"])
@pytest.mark.parametrize(("room", "width"), [(7, 128), (5, 1001), (700, 1408)])
def test_masked_rows_are_neither_read_nor_written(device, dtype, name, room, width):
    counts = torch.tensor([0, room, 3, -1, room + 5, 1, 0], dtype=torch.int32, device=device)
    valid = torch.arange(room, device=device) < counts[:, None]
    x = activations(7, room, 2 * width, device=device, dtype=dtype)
    quantizer = name and quantizer_case(name, (7, room, width), device)[0]

    def run(**options):
        result = quantern.silu_mul(x, quantizer=quantizer, **options)
        return result if name else (result,)

    expected = run()
    x[~valid] = torch.nan
    allocated = run(counts=counts)
    guarded = [Guarded(part.shape, part.dtype, device, part.stride()) for part in allocated]
    run(counts=counts, out=tuple(part.tensor for part in guarded))
    for wanted, fresh, part in zip(expected, allocated, guarded, strict=True):
        assert torch.equal(bits(fresh)[valid], bits(wanted)[valid])
        assert torch.equal(bits(part.tensor)[valid], bits(wanted)[valid])
        assert (bits(part.tensor)[~valid].view(torch.uint8) == 0xFF).all()
        part.assert_guards_intact()


@pytest.mark.parametrize(
    ("layout", "strides"), [("column", (12, 1, 6)), ("column_padded", (16, 1, 8))]
)
def test_masked_scales_are_column_major_for_each_expert(device, layout, strides):
    x, counts = activations(3, 6, 512, device=device), torch.zeros(3, device=device).int()
    quantizer = quantern.PerGroup(scale_layout=layout)
    assert quantern.gelu_mul(x, counts=counts, quantizer=quantizer)[1].stride() == strides


def test_reference_matrices_are_hadamard():
    for order, matrix in reference.OUTER_MATRICES.items():
        assert torch.equal(matrix.float() @ matrix.float().T, order * torch.eye(order))


@pytest.mark.parametrize("block", HADAMARD_BLOCKS)
def test_hadamard(device, any_dtype, block):
    if device == "cuda" and block > LARGEST_HADAMARD:
        with refuses(f"block_size is {block}, expected one whose FP32 values fit"):
            quantern.hadamard(activations(1, block, device=device, dtype=any_dtype))
        return
    for rows, blocks, misalignment in [
        (5, 1, 0),
        (3, 3, 1),
        (2, max(5000 // block, 2), 0),
        (0, 1, 0),
    ]:
        x = activations(rows, blocks * block, device=device, dtype=any_dtype)
        original = x.clone()
        out = quantern.hadamard(x, None if blocks == 1 else block)
        assert_within(out, *reference.hadamard(x, block))
        assert_same_bits(x, original)
        assert_same_bits(out, quantern.hadamard(x.cpu(), block))
        in_place = Guarded(x.shape, any_dtype, device, misalignment=misalignment)
        quantern.hadamard(in_place.holding(x), block, out=in_place.tensor)
        assert_same_bits(in_place.tensor, out)
        in_place.assert_guards_intact()


def test_hadamard_scale(device):
    x = activations(3, 96, device=device, dtype=torch.float32)
    assert_within(quantern.hadamard(x, 48, scale=1), *reference.hadamard(x, 48, 1))


@pytest.mark.parametrize("name", PROLOGUES)
@pytest.mark.parametrize("width", [64, 512, 3072])
def test_strided_input_equals_contiguous(device, any_dtype, name, width):
    x, op = prologue_case(name, (2, 6, width), any_dtype, device)
    for view in strided_copies(x).values():
        assert_same_bits(op(view), op(x))

"""A prologue and a quantizer in one call give the bits of two, whatever the batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
import reference
from cards import LARGEST_HADAMARD
from row_cases import PROLOGUES, QUANTIZERS, largest_hadamard_block, prologue_case, quantizer_case
from tensors import activations, assert_same_bits, bits

# Between them they reach every kernel: teams within a warp, ragged rows, two chunks, many tiles.
WIDTHS = [128, 1002, 4096, 20_480, 65_536]


def check_fusion(prologue, quantizer_names, shape, dtype, device):
    x, op = prologue_case(prologue, shape, dtype, device)
    x[1:2, -1] = torch.nan
    values = op(x)
    assert not values[::2].isnan().any()
    for name in quantizer_names:
        quantizer, expected_of = quantizer_case(name, shape, device)
        fused = op(x, quantizer=quantizer)
        assert_same_bits(fused, quantern.quantize_rows(values, quantizer))
        assert_same_bits(fused, expected_of(values))


@pytest.mark.parametrize("prologue", PROLOGUES)
@pytest.mark.parametrize("width", WIDTHS)
def test_every_combination(device, any_dtype, prologue, width):
    # The CPU has one path for every width.
    names = QUANTIZERS if device == "cuda" or width < 5000 else ["token", "group"]
    check_fusion(prologue, names, (3, width), any_dtype, device)


@given(
    prologue=st.sampled_from(PROLOGUES),
    quantizer=st.sampled_from(QUANTIZERS),
    rows=st.integers(0, 70),
    width=st.integers(1, 600) | st.integers(1, 100).map(lambda n: 96 * n),
)
def test_any_shape(device, any_dtype, prologue, quantizer, rows, width):
    if prologue == "hadamard" and not largest_hadamard_block(width):
        width *= 2
    check_fusion(prologue, [quantizer], (rows, width), any_dtype, device)


@pytest.mark.parametrize(
    "block", [12, 32, 448, 512, 640, 1024, 12_288, min(28_672, LARGEST_HADAMARD)]
)
def test_hadamard_blocks_across_groups(device, any_dtype, block):
    x = activations(3, 7 * block, device=device, dtype=any_dtype)
    for name in ("group", "group 64", "token"):
        quantizer, expected_of = quantizer_case(name, x.shape, device)
        fused = quantern.hadamard(x, block, quantizer=quantizer)
        assert_same_bits(fused, expected_of(quantern.hadamard(x, block)))


def test_gate_into_the_groups_of_a_shard(device, dtype):
    x = activations(5, 2 * 576, device=device, dtype=dtype)
    fused = quantern.silu_mul(x, quantizer=quantern.PerGroup(offset=64))
    assert_same_bits(fused, reference.quantize_groups(quantern.silu_mul(x), offset=64))


@pytest.mark.parametrize("prologue", PROLOGUES)
@pytest.mark.parametrize("width", [256, 1002, 2560, 4096, 8192])
def test_a_row_does_not_depend_on_its_batch(device, dtype, prologue, width):
    """On the GPU, a batch this large gets another variant, and looks ahead."""
    rows = (8_000_000 if device == "cuda" else 50_000) // width
    x, op = prologue_case(prologue, (rows, width), dtype, device)
    for name in (None, "group", "token", "token int8", "static", "static int8"):
        quantizer = name and quantizer_case(name, (rows, width), device)[0]
        whole = op(x, quantizer=quantizer)
        for part in (slice(0, 1), slice(rows - 3, rows)):
            alone = op(x[part], quantizer=quantizer)
            assert torch.equal(bits(alone[0]), bits(whole[0][part] if name else whole[part][0]))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("prologue", ["add norm", "silu", "hadamard"])
def test_prologues_past_two_to_the_31_elements(prologue):
    small, op = prologue_case(prologue, (200, 4096), torch.bfloat16, "cuda")
    x = small.new_empty(524_416, small.shape[1]).normal_()
    x[-200:] = small
    assert_same_bits(op(x)[-200:], op(small))
    for quantizer in (quantern.PerGroup(), quantern.PerToken(torch.int8, zero_points=True)):
        fused = tuple(part[-200:] for part in op(x, quantizer=quantizer))
        assert_same_bits(fused, op(small, quantizer=quantizer))


@pytest.mark.gpu
@pytest.mark.large
def test_quantizers_past_two_to_the_31_elements():
    x = torch.empty(524_416, 4097, dtype=torch.bfloat16, device="cuda").normal_()
    x[-1, -1] = 99
    codes, scale = quantern.quantize_rows(x, quantern.PerTensor())
    assert_same_bits((codes[-9:], scale), reference.quantize_tensor(x[-9:]))
    assert_same_bits(quantern.dequantize(codes, scale)[-9:], quantern.dequantize(codes[-9:], scale))
    by_token = tuple(part[-9:] for part in quantern.quantize_rows(x, quantern.PerToken()))
    assert_same_bits(by_token, reference.quantize_rows(x[-9:]))
    experts, counts = x[:, :4096].unflatten(0, (4, -1)), torch.full((4,), 2**20).int().cuda()
    masked = quantern.silu_mul(experts, counts=counts)[-1, -9:]
    assert_same_bits(masked, quantern.silu_mul(experts[-1, -9:]))

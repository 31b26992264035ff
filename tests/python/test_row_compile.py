import pytest
import torch

import quantern
from row_cases import QUANTIZERS, quantizer_case
from schemas import Recorder, assert_schema_and_fake_hold
from tensors import activations, assert_same_bits, weights


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_token_count(device):
    norm_weight = activations(256, device=device)
    gate_up, down = weights(512, 256, device), weights(256, 256, device)
    by_token = quantern.PerToken(torch.int8, zero_points=True)

    def block(x, residual):
        groups = quantern.PerGroup(scale_layout="column_padded", power_of_two_scales=True)
        a = quantern.rms_norm(x, norm_weight, residual=residual, quantizer=groups)
        a = quantern.silu_mul(quantern.block_fp8_gemm(*a, *gate_up), quantizer=groups)
        rotated = quantern.hadamard(quantern.block_fp8_gemm(*a, *down), 128, quantizer=by_token)
        return quantern.dequantize(*rotated)

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (5, 2, 3, 7, 8, 83):
        x, residual = (activations(tokens, 256, device=device) for _ in range(2))
        twin = residual.clone()
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_same_bits((compiled(x, residual), residual), (block(x, twin), twin))


def test_hadamard_changes_its_input_only_in_place(device):
    x = activations(5, 256, device=device)
    original, expected = x.clone(), quantern.hadamard(x)
    assert_same_bits(torch.compile(lambda x: quantern.hadamard(x), fullgraph=True)(x), expected)
    assert_same_bits(x, original)
    torch.compile(lambda x: quantern.hadamard(x, out=x), fullgraph=True)(x)
    assert_same_bits(x, expected)


def check_calls(make_calls):
    with Recorder() as recorder:
        make_calls()
    assert recorder.calls
    for op, arguments in recorder.calls:
        for declared, value in zip(op._schema.arguments, arguments, strict=True):
            if declared.alias_info is not None and value is not None:
                value.zero_()
        assert_schema_and_fake_hold(op, arguments)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_schemas_and_fakes_of_each_quantizer(device, name):
    x, counts = activations(2, 3, 640, device=device), torch.full((2,), 3, device=device).int()
    halves, wholes = (quantizer_case(name, (2, 3, width), device)[0] for width in (320, 640))
    check_calls(
        lambda: [
            quantern.quantize_rows(x, wholes),
            quantern.silu_mul(x, counts=counts, quantizer=halves),
            quantern.rms_norm(x, residual=x.clone(), quantizer=wholes),
        ]
    )


def test_schemas_and_fakes_of_other_shapes(device):
    x = activations(2, 3, 272, device=device)
    check_calls(
        lambda: [
            quantern.quantize_group_fp8(x, 64, offset=16),
            quantern.quantize_group_fp8(x[:, :0], scale_layout="column_padded"),
            quantern.quantize_group_fp8(x[0, 0]),
            quantern.quantize_block_fp8(x[0]),
            quantern.dequantize(*quantern.quantize_rows(x, quantern.PerTensor()), dtype=torch.half),
            quantern.gelu_mul(x),
            quantern.hadamard(x, 16, out=torch.empty_like(x)),
        ]
    )

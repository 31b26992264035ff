import subprocess
import sys
from functools import partial

import pytest
import torch

import quantern
from cards import only_hopper
from quantern.nn import Fp8BlockLinear
from row_cases import PROLOGUES, prologue_case
from tensors import activations, peak_bytes, resident_bytes, weights


def test_a_million_calls_leak_nothing(device):
    bias = torch.zeros(1, dtype=torch.bfloat16, device=device)
    layer = Fp8BlockLinear.from_quantized(*weights(1, 16, device), bias)
    x = activations(1, 16, device=device)
    for _ in range(10_000):
        layer(x)
    before = resident_bytes()
    for _ in range(1_000_000):
        layer(x)
    assert resident_bytes() - before < 4_000_000


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 1000])
@only_hopper
def test_memory_is_the_output_and_the_quantized_input(tokens):
    layer = Fp8BlockLinear.from_quantized(*weights(256, 4096, "cuda"))
    x = activations(tokens, 4096 + 64, device="cuda")[:, :4096]
    assert peak_bytes(lambda: layer(x)) <= tokens * (2 * 256 + 4096 + 4 * 32)


def test_import_starts_no_gpu_and_no_optional_package():
    check = (
        "import sys, torch, quantern;"
        "assert not torch.cuda.is_initialized();"
        "assert not {'matplotlib', 'rich', 'transformers', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_row_op_calls_leak_nothing(device):
    x, cap = activations(1, 16, device=device), torch.ones(1, device=device)
    quantizer = quantern.PerToken(scale_ub=cap)
    for calls in (10_000, 1_000_000):
        before = resident_bytes()
        for _ in range(calls):
            quantern.hadamard(x, 16, scale=1, quantizer=quantizer)
    assert resident_bytes() - before < 4_000_000


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROLOGUES)
def test_row_ops_allocate_only_their_outputs(name):
    x, op = prologue_case(name, (64, 4096), torch.bfloat16, "cuda")
    x, residual = x.T.contiguous().T, x.clone()
    if name == "add norm":
        op = partial(quantern.rms_norm, residual=residual)
    assert peak_bytes(lambda: op(x, quantizer=quantern.PerGroup())) == 64 * (4096 + 4 * 32)
    assert peak_bytes(lambda: quantern.quantize_rows(x, quantern.PerTensor())) == x.numel() + 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 512])
@only_hopper
def test_weight_only_memory_is_the_output(tokens):
    layout = quantern.Awq()
    weight = layout.quantize(activations(256, 4096, device="cuda"))
    tensors = layout.export(weight)
    x = activations(tokens, 4096 + 64, device="cuda")[:, :4096]
    assert peak_bytes(lambda: quantern.weight_only_linear(x, weight)) == tokens * 2 * 256
    assert peak_bytes(lambda: quantern.awq_linear(x, *tensors.values())) == tokens * 2 * 256
    assert peak_bytes(lambda: layout.pack(tensors)) == weight.data.nbytes

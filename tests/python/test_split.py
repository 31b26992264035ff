"""Taking linears and experts apart, and putting them together."""

import pytest
import torch

import quantern
import scaled_cases
from expert_cases import FORMATS, random_case, random_input
from tensors import activations, assert_same_bits, refuses

LAYERS = {
    "block": quantern.nn.Fp8BlockLinear.from_linear,
    "static": lambda plain: scaled_cases.random_layer(
        300, 256, plain.weight.device, "int8 static zero point", torch.bfloat16
    ),
    "packed": lambda plain: quantern.nn.WeightOnlyLinear.from_linear(plain, quantern.Awq()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_parts_give_the_columns_of_the_whole(device, batch_invariant, name):
    layer = LAYERS[name](
        torch.nn.Linear(256, 300 + 4 * (name == "packed")).to(device, torch.bfloat16)
    )
    x, widths = activations(5, 256, device=device), [136, 8, layer.out_features - 144]
    with torch.no_grad():
        assert_same_bits(torch.cat([part(x) for part in layer.split(widths)], 1), layer(x))
    with refuses("widths is [136, 8], expected positive ones that add up to"):
        layer.split(widths[:2])


@pytest.mark.parametrize("kind", FORMATS)
def test_experts_come_back_from_their_layers(device, kind):
    layer, inputs = random_case(kind, 3, device).layer, random_input(7, 2, 3, device)
    experts = [layer.layers_of(expert) for expert in range(3)]
    assert_same_bits(type(layer).from_layers(experts)(*inputs), layer(*inputs))
    experts[1][2] = torch.nn.Linear(144, 272)
    with refuses("experts has other layers"):
        type(layer).from_layers(experts)

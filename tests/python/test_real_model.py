"""Real weights and activations, whose outliers random data lacks."""

import os

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from quantern.nn import Fp8BlockLinear
from reference import assert_linear

MODEL = os.environ.get("QUANTERN_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = (
    "A language model spends most of its time reading weights from memory. Storing each of them in"
    " eight bits instead of sixteen halves that time, as long as the kernels can keep up. The price"
    " is a little noise in every product, which a scale for each block of weights keeps small, so"
    " that the model's answers hardly change. The same idea applies to the activations."
)


@pytest.fixture
def model_and_tokens(device):
    try:
        model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
        tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot load {MODEL}; set QUANTERN_TEST_MODEL to a local copy: {error}")
    return model, tokens.to(device)


@torch.no_grad()
def test_every_linear_of_a_model(model_and_tokens):
    model, tokens = model_and_tokens
    expected = model(tokens).last_hidden_state
    errors = []

    def check(layer, inputs, out):
        operands = (layer.weight, layer.weight_scale_inv)
        errors.append(assert_linear(out, inputs[0], *operands))
        for count in (1, 4, 16, 40):  # The first token has the largest outliers.
            x = inputs[0][:, :count]
            assert_linear(layer.forward(x), x, *operands)

    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, Fp8BlockLinear.from_linear(module))
            model.get_submodule(name).register_forward_hook(check)
    hidden = model(tokens).last_hidden_state

    assert len(errors) == 7 * model.config.num_hidden_layers
    assert torch.tensor(errors).mean() < 0.0019
    assert torch.cosine_similarity(hidden.float(), expected.float(), dim=-1).mean() > 0.98

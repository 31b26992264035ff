"""Real weights and activations, whose outliers random data lacks."""

import pytest
import torch
from transformers import AutoModel

import quantern
from quantern.models.generation import prefill
from quantern.models.rounding import SCHEMES
from quantern.nn import Fp8BlockLinear
from real_models import ENCODER, MODEL, text_for
from reference import assert_linear


@torch.no_grad()
def test_every_linear_of_a_model(device):
    tokens = text_for(MODEL, device)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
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


def similarity(first, second):
    return torch.cosine_similarity(first.float(), second.float(), dim=-1).mean()


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_decoder_in_every_scheme(device, scheme):
    tokens = text_for(MODEL, device)[:, :40]
    model = quantern.from_pretrained(MODEL, scheme, device=device)
    plain = quantern.from_pretrained(MODEL, device=device)
    outputs = model(tokens, output_hidden_states=True)
    expected = plain.model(tokens).last_hidden_state
    assert similarity(outputs.hidden_states[-1], expected) > (0.85 if scheme == "w4a16" else 0.97)

    _, decoder = prefill(model, tokens[:, :32], torch.ones_like(tokens[:, :32]), 40)
    logits = torch.stack([decoder.step(token) for token in tokens[:, 32:].T], 1)
    assert similarity(logits, outputs.logits[:, 32:]) > (0.995 if "a16" in scheme else 0.97)


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_an_encoder_in_every_scheme(device, tmp_path, scheme):
    tokens = text_for(ENCODER, device)
    model = AutoModel.from_pretrained(ENCODER, dtype=torch.float16).to(device)
    expected = model(tokens).last_hidden_state
    hidden = quantern.quantize(model, scheme)(tokens).last_hidden_state
    assert similarity(hidden, expected) > (0.9 if scheme == "w4a16" else 0.99)
    model.save_pretrained(tmp_path)
    again = quantern.from_pretrained(tmp_path, device=device)
    assert torch.equal(again(tokens).last_hidden_state, hidden)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantern
from routing_cases import assert_routing
from tensors import assert_same_bits, refuses, strided_copies


@pytest.mark.parametrize("renormalize", [False, True])
def test_qwen3(renormalize, device, any_dtype):
    assert_routing(
        2 * torch.randn(301, 128, device=device, dtype=any_dtype), 8, renormalize=renormalize
    )


def test_deepseek_v3_equals_transformers(device):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    block = DeepseekV3MoE(DeepseekV3Config(hidden_size=16, moe_intermediate_size=8)).to(device)
    block.gate.weight.data.normal_(0, 0.3)
    bias = block.gate.e_score_correction_bias.normal_(0, 0.1)
    seen = []
    block.experts.forward = lambda x, ids, weights: seen.extend([ids, weights]) or x
    x = torch.randn(1, 50, 16, device=device)
    block(x)
    logits = x[0] @ block.gate.weight.detach().T
    options = {
        "scoring": "sigmoid",
        "renormalize": True,
        "bias": bias,
        "groups": 8,
        "top_groups": 4,
        "scale": 2.5,
    }
    assert_routing(logits, 8, **options)
    ids, weights = quantern.route(logits, 8, **options)
    dense = torch.zeros_like(logits)
    torch.testing.assert_close(dense.scatter(1, ids.long(), weights), dense.scatter(1, *seen))


@given(
    st.sampled_from(["softmax", "sigmoid"]),
    st.integers(1, 32),
    st.integers(1, 32),
    st.booleans(),
    st.data(),
)
def test_any_groups(device, scoring, groups, group_size, biased, data):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(top_groups * group_size, 32)))
    logits = torch.randn(9, groups * group_size, device=device, dtype=torch.bfloat16)
    bias = 0.1 * torch.randn(groups * group_size, device=device) if biased else None
    assert_routing(logits, top_k, scoring, biased, bias, groups, top_groups)


def test_ties_and_values_that_are_not_finite(device):
    logits = torch.zeros(4, 70, device=device)
    logits[0, ::2], logits[1, 40], logits[2, 1:], logits[3] = (
        -0.0,
        torch.nan,
        -torch.inf,
        -torch.inf,
    )
    ids, weights = quantern.route(logits, 3, scoring="sigmoid", renormalize=True)
    assert ids.tolist() == [[0, 1, 2], [40, 0, 1], [0, 1, 2], [0, 1, 2]]
    expected = torch.tensor([[1 / 3] * 3, [torch.nan] * 3, [1, 0, 0], [0, 0, 0]], device=device)
    torch.testing.assert_close(weights, expected, equal_nan=True)


def test_strides_change_no_bit(device):
    logits = torch.randn(2, 6, 60, device=device)
    for view in strided_copies(logits).values():
        assert_same_bits(quantern.route(view, 4), quantern.route(logits, 4))
    assert quantern.route(logits[:0], 4)[0].shape == (0, 6, 4)


@pytest.mark.gpu
@pytest.mark.large
def test_logits_past_2_to_the_31():
    logits = torch.randn(2**22 + 9, 512, device="cuda", dtype=torch.bfloat16)
    last = tuple(tensor[-9:] for tensor in quantern.route(logits, 2))
    assert_same_bits(last, quantern.route(logits[-9:], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k is 0, expected 1 to 32"),
        ({"top_k": 13}, "top_k is 13, expected 1 to 12"),
        ({"top_k": 4, "groups": 4}, "top_k is 4, expected 1 to 3"),
        ({"groups": 5}, "groups is 5, expected a divisor of the 12 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3, expected 1 to 2"),
        ({"scoring": "tanh"}, "scoring is 'tanh', expected softmax or sigmoid"),
        ({"bias": torch.zeros(3)}, "bias has shape [3], expected [12]"),
        ({"logits": torch.zeros(1, 1025)}, "logits has 1025 experts, expected 1 to 1024"),
    ],
)
def test_refusals(options, message):
    with refuses(message):
        quantern.route(**{"logits": torch.zeros(2, 12), "top_k": 2} | options)

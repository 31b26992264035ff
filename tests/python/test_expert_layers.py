"""The state of the layers of experts, and what they refuse."""

import copy
import io

import pytest
import torch

import quantern
from expert_cases import FORMATS, random_case, random_input
from quantern.nn import Fp8Experts, WeightOnlyExperts
from tensors import Guarded, assert_same_bits, refuses

LAYERS = {
    "block": Fp8Experts.from_weights,
    "channel": lambda *weights: Fp8Experts.from_weights(*weights, per_channel=True),
    "awq": lambda *weights: WeightOnlyExperts.from_weights(*weights, quantern.Awq(32)),
    "gptq": lambda *weights: WeightOnlyExperts.from_weights(*weights, quantern.Gptq(group_size=32)),
}


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_stands_in_for_the_experts_of_transformers(kind, device):
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(
        hidden_size=160, moe_intermediate_size=96, num_experts=6, num_experts_per_tok=2
    )
    block = Qwen3MoeSparseMoeBlock(config).to(device, torch.bfloat16)
    for parameter in block.parameters():
        parameter.normal_(0, 0.08)
    x = torch.randn(2, 9, 160, device=device, dtype=torch.bfloat16)
    expected = block(x)
    block.experts = LAYERS[kind](block.experts.gate_up_proj, block.experts.down_proj)
    assert (block(x) - expected).norm() / expected.norm() < (
        0.08 if kind in ("block", "channel") else 0.2
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_saving_loading_and_copying(kind, device):
    layer, other = (random_case(kind, 3, device).layer for _ in range(2))
    inputs = random_input(5, 2, 3, device)
    expected = layer(*inputs)
    addresses = [buffer.data_ptr() for buffer in other.buffers()]
    other.load_state_dict({name: tensor.cpu() for name, tensor in layer.state_dict().items()})
    assert addresses == [buffer.data_ptr() for buffer in other.buffers()]
    torch.save(layer, file := io.BytesIO())
    assigned = copy.deepcopy(layer).to("meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (other, pickled, assigned, copy.deepcopy(layer).half()):
        assert_same_bits(twin(*inputs), expected)


def test_the_state_has_a_checkpoint_s_names():
    assert list(Fp8Experts(2, 16, 16).state_dict()) == [
        "gate_up_proj",
        "gate_up_proj_scale_inv",
        "down_proj",
        "down_proj_scale_inv",
    ]
    state = random_case("awq", 2, "cpu").layer.state_dict()
    assert set(state) == {
        f"{expert}.{part}_proj.{name}"
        for expert in "01"
        for part in ("gate", "up", "down")
        for name in ("qweight", "scales", "qzeros")
    }


@pytest.mark.parametrize(
    "layer", [Fp8Experts(2, 32, 32), WeightOnlyExperts(2, 32, 32, quantern.Awq())]
)
def test_a_layer_that_was_never_loaded_gives_nan(layer):
    assert layer(*random_input(2, 1, 2, "cpu", 32)).isnan().all()
    assert layer.load_state_dict({}, strict=False).missing_keys


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("block", "down_proj", torch.Tensor.float, "down_proj has dtype torch.float32"),
        ("block", "down_proj_scale_inv", None, "down_proj comes without its down_proj_scale_inv"),
        ("channel", "down_proj_scale", torch.Tensor.int, "down_proj_scale has dtype torch.int32"),
        ("awq", "1.up_proj.scales", None, "1.up_proj.scales is missing"),
        ("awq", "1.up_proj.scales", torch.Tensor.bfloat16, "1.up_proj has other scales"),
    ],
)
def test_a_broken_state_is_refused(kind, name, change, message):
    layer = random_case(kind, 2, "cpu").layer
    state = layer.state_dict()
    tensor = state.pop(name)
    with refuses(message):
        layer.load_state_dict(state | ({name: change(tensor)} if change else {}))


def test_formats_that_experts_lack_are_refused():
    with refuses("expected one of 4 bits"):
        WeightOnlyExperts(2, 32, 32, quantern.Gptq(bits=8))
    layout = quantern.Gptq(group_size=32)
    state = WeightOnlyExperts.from_weights(
        torch.randn(1, 128, 64), torch.randn(1, 64, 64), layout
    ).state_dict()
    with refuses("0.down_proj.bias is given"):
        WeightOnlyExperts.from_checkpoint(layout, state | {"0.down_proj.bias": torch.ones(64)})
    with refuses("0.up_proj has act-order"):
        WeightOnlyExperts.from_checkpoint(
            layout, state | {"0.up_proj.g_idx": torch.arange(64).int() % 2}
        )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.float(), "x has dtype float32, expected bfloat16 or float16"),
        ("x", lambda x: x[:, :16], "x has shape [5, 16], expected [5, 64]"),
        ("topk_ids", lambda ids: ids[:4], "topk_ids has shape [4, 2], expected [5, 2]"),
        ("topk_ids", lambda ids: ids.repeat(1, 17), "topk_ids has shape [5, 34], expected [5, 32]"),
        (
            "topk_ids",
            lambda ids: ids.float(),
            "topk_ids has dtype float32, expected int32 or int64",
        ),
        (
            "topk_weights",
            lambda weights: weights[:, :1],
            "topk_weights has shape [5, 1], expected [5, 2]",
        ),
        (
            "gate_up",
            lambda codes: codes[:, :48],
            "gate_up has shape [3, 48, 64], expected 1 to 1024 experts",
        ),
        ("gate_up", lambda codes: codes.mT, "rows must be dense"),
        (
            "gate_up_scale",
            lambda scales: scales.mT,
            "gate_up_scale has shape [3, 1, 2], expected [3, 2, 1]",
        ),
        (
            "down",
            lambda codes: codes[:, :, :16],
            "down is of weights [3, 64, 16], expected [3, 64, 32]",
        ),
        (
            "down_scale",
            lambda scales: scales.expand(3, 64, 1),
            "down has channel scales, expected block scales",
        ),
        ("down_scale", lambda _: None, "gate_up_scale or down_scale is missing"),
        ("shared_experts", lambda _: 3, "shared_experts is 3, expected 0 to 2"),
        ("intermediate_offset", lambda _: 8, "intermediate_offset is 8, expected a multiple of 16"),
        ("expert_map", lambda _: torch.zeros(4), "expert_map has dtype float32, expected int32"),
        ("out", lambda out: out[:4], "out has shape [4, 64], expected [5, 64]"),
    ],
)
def test_refusals(name, change, message, device):
    tensors = (
        *random_input(5, 2, 3, device, 64),
        *random_case("block", 3, device, 64, 32).layer.buffers(),
    )
    names = ("x", "topk_ids", "topk_weights", "gate_up", "gate_up_scale", "down", "down_scale")
    out = Guarded((5, 64), torch.bfloat16, device)
    arguments = dict(zip(names, tensors, strict=True)) | {"out": out.tensor}
    with refuses(message):
        quantern.fp8_moe(**arguments | {name: change(arguments.get(name))})
    out.assert_unwritten()

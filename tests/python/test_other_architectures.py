"""Models that do more with a linear than call it, and checkpoints that change more than linears."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import quantern
from model_cases import WRITERS, Folder, assert_close_logits, logits_of, tiny
from quantern.models.rounding import SCHEMES
from tensors import assert_same_bits, refuses


class ReadsItsWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(128, 128, bias=False) for _ in range(2))

    @torch.no_grad()
    def forward(self, x):
        return self.gate_proj(x) + F.linear(x.float(), self.up_proj.weight.float())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_module_that_reads_a_weight_gets_its_values(device, scheme):
    plain = ReadsItsWeights().to(device, torch.float16)
    model = quantern.quantize(copy.deepcopy(plain), scheme)
    x = torch.randn(9, 128, device=device, dtype=torch.float16)
    assert_close_logits(model(x), plain(x), 0.1 if scheme == "w4a16" else 0.05)
    assert model.up_proj.weight.dtype == torch.float16
    assert not isinstance(model.up_proj, torch.nn.Linear)

    other = quantern.quantize(ReadsItsWeights().to(device, torch.float16), scheme)
    other.load_state_dict(model.state_dict())
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    for same in other, torch.load(saved, weights_only=False):
        assert_same_bits(same(x), model(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_such_a_linear_merges_and_splits_by_its_codes(scheme):
    model = quantern.quantize(ReadsItsWeights().half(), scheme)
    x = torch.randn(9, 128, dtype=torch.float16)
    expected = model.up_proj(x)
    merged = type(model.gate_proj).merge(model.gate_proj, model.up_proj)
    assert_same_bits(merged(x)[:, 128:], expected)
    assert_same_bits(model.up_proj.split([128])[0](x), expected)


@pytest.mark.parametrize("scheme", ["fp8-block", "w8a16"])
def test_mamba_multiplies_by_a_weight_itself(tmp_path, scheme):
    plain = tiny("Mamba")
    quantern.quantize(copy.deepcopy(plain), scheme).save_pretrained(tmp_path)
    model = quantern.from_pretrained(tmp_path, device="cpu")
    assert not isinstance(model.backbone.layers[0].mixer.dt_proj, torch.nn.Linear)
    assert_close_logits(logits_of(model), logits_of(plain), 0.12)


def test_a_router_within_a_module_stays_unquantized():
    model = quantern.quantize(tiny("HunYuanMoEV1").half(), "int8")
    assert type(model.model.layers[0].mlp.gate.wg) is torch.nn.Linear


@pytest.mark.parametrize("router", ["gate", "gate.wg"])
def test_the_router_of_a_block_that_is_quantized_alone_stays(router):
    block = tiny("HunYuanMoEV1").half().model.layers[0].mlp
    block.set_submodule(router, block.gate.wg)
    assert type(quantern.quantize(block, "int8").get_submodule(router)) is torch.nn.Linear


def test_projections_that_move_to_another_parent_are_saved(tmp_path):
    model = quantern.quantize(tiny("BigBird"), "w8a16")
    logits = logits_of(model)  # A short input has it build new attention modules.
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(quantern.from_pretrained(tmp_path, device="cpu")), logits)


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16"])
def test_linears_that_checkpoints_have_joined_are_saved_apart(tmp_path, scheme):
    model = quantern.quantize(tiny("NomicBert"), scheme)
    model.save_pretrained(tmp_path)
    logits = logits_of(model)
    assert torch.equal(logits_of(quantern.from_pretrained(tmp_path, device="cpu")), logits)
    assert_close_logits(logits_of(type(model).from_pretrained(tmp_path)), logits, 0.1)


def test_a_linear_that_transformers_splits_is_refused(tmp_path):
    folder = Folder(tmp_path, tiny("NomicBert"))
    with refuses("attn.Wqkv; load the model with it, then call quantern.quantize"):
        quantern.from_pretrained(tmp_path, "fp8-block", device="cpu")

    key = next(key for key in folder.tensors if key.endswith("Wqkv.weight"))
    folder.tensors[key] = folder.tensors[key].to(torch.float8_e4m3fn)
    folder.tensors[f"{key}_scale_inv"] = torch.full((3, 1), 2.0)
    folder.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with refuses("attn.Wqkv, expected quantized linears as the model has them"):
        quantern.from_pretrained(folder.write(), device="cpu")


@pytest.fixture
def with_activation_scales(tmp_path):
    """AutoAWQ multiplies the columns after a GELU by these, and has the GELU divide by them."""
    plain = tiny("Starcoder2")
    folder = Folder(tmp_path / "quantized", plain)
    for index in range(2):
        scales = 2 ** torch.randint(-1, 2, (256,)).half()
        folder.tensors[f"model.layers.{index}.mlp.act.scales"] = scales
        folder.tensors[f"model.layers.{index}.mlp.c_proj.weight"] *= scales
    values, folder.config["quantization_config"] = WRITERS["awq"](folder)
    for name, weight in values.items():
        scales = folder.tensors.get(name.replace("c_proj", "act.scales"), 1)
        plain.get_submodule(name).weight.data = (weight / scales).half()
    return folder, plain.float()


def test_awq_scales_of_an_activation_apply_and_are_saved(device, tmp_path, with_activation_scales):
    folder, twin = with_activation_scales
    model = quantern.from_pretrained(folder.write(), device=device)
    assert_close_logits(logits_of(model), logits_of(twin), 0.005)
    model.save_pretrained(tmp_path / "again")
    again = quantern.from_pretrained(tmp_path / "again", device=device)
    assert torch.equal(logits_of(again), logits_of(model))


def test_scales_of_another_module_are_refused(with_activation_scales):
    folder, _ = with_activation_scales
    folder.tensors["model.layers.0.mlp.scales"] = torch.ones(128)
    with refuses("model.layers.0.mlp.scales is given, expected scales only for an activation"):
        quantern.from_pretrained(folder.write(), device="cpu")

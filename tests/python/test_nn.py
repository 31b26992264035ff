import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
from quantern.nn import Fp8BlockLinear
from reference import FP8, assert_linear
from tensors import activations, assert_same_bits, weights


def random_layer(channels, features, device, **options):
    bias = torch.randn(channels, device=device).bfloat16()
    return Fp8BlockLinear.from_quantized(*weights(channels, features, device), bias, **options)


def assert_layer(layer, x):
    out = layer(x)
    options = {name: getattr(layer, name) for name in ("n_offset", "k_offset")}
    operands = (layer.weight, layer.weight_scale_inv, layer.bias, layer.power_of_two_scales)
    assert_linear(out, x, *operands, **options)
    return out


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_loads_a_checkpoint_as_stored(device, tmp_path, stored, assign):
    codes, scales = weights(576, 384, "cpu")
    save_file({"0.weight": codes, "0.weight_scale_inv": scales.to(stored)}, tmp_path / "file")
    model = torch.nn.Sequential(Fp8BlockLinear(384, 576, device="meta" if assign else device))
    model.load_state_dict(load_file(tmp_path / "file", device), assign=assign)
    assert_same_bits(tuple(model.state_dict().values()), (codes, scales.to(stored).float()))
    assert_layer(model[0], activations(3, 384, device=device))


def test_refuses_checkpoints_that_would_load_wrongly():
    codes, scales = weights(384, 256, "cpu")
    layer = Fp8BlockLinear(256, 384)
    with pytest.raises(ValueError, match=r"weight has dtype torch\.bfloat16"):
        layer.load_state_dict({"weight": codes.bfloat16(), "weight_scale_inv": scales})
    with pytest.raises(ValueError, match="without its weight_scale_inv"):
        layer.load_state_dict({"weight": codes}, strict=False)
    with pytest.raises(ValueError, match=r"weight_scale_inv has dtype torch\.uint8"):
        layer.load_state_dict({"weight": codes, "weight_scale_inv": scales.to(torch.uint8)})
    with pytest.raises(RuntimeError, match="size mismatch for weight_scale_inv"):
        layer.load_state_dict({"weight": codes, "weight_scale_inv": scales.T})
    assert layer(activations(1, 256, device="cpu")).isnan().all()


@pytest.mark.parametrize("power_of_two", [False, True])
def test_from_linear(device, dtype, power_of_two):
    linear = torch.nn.Linear(272, 130, device=device, dtype=dtype)
    layer = Fp8BlockLinear.from_linear(linear, power_of_two_scales=power_of_two)
    expected = reference.quantize_blocks(linear.weight.detach(), power_of_two)
    assert_same_bits((layer.weight, layer.weight_scale_inv), expected)
    x = activations(2, 5, 272, device=device, dtype=dtype)
    assert (assert_layer(layer, x) - linear(x)).norm() < 0.05 * linear(x).norm()


def test_from_a_float32_linear(device):
    layer = Fp8BlockLinear.from_linear(torch.nn.Linear(128, 8, device=device))
    assert_layer(layer, activations(2, 128, device=device))


def test_casting_a_model_keeps_codes_and_scales(device):
    layer = random_layer(130, 256, "cpu")
    model = copy.deepcopy(torch.nn.Sequential(layer)).to(device, torch.float16)
    assert (model[0].weight.dtype, model[0].bias.dtype) == (FP8, torch.float16)
    assert_same_bits(model[0].weight, layer.weight)
    assert_same_bits(model[0].weight_scale_inv, layer.weight_scale_inv)
    assert_layer(model[0], activations(2, 256, device=device, dtype=torch.float16))


@pytest.mark.parametrize("tokens", [1, 16, 150])
def test_shards_of_channels_join(device, tokens):
    layer, x = random_layer(1536, 256, device), activations(tokens, 256, device=device)
    joined = torch.cat([layer.shard(0, at, at + 192)(x) for at in range(0, 1536, 192)], -1)
    assert_linear(joined, x, layer.weight, layer.weight_scale_inv, layer.bias)


@pytest.mark.parametrize("tokens", [1, 16, 150])
def test_shards_of_features_sum(device, tokens):
    """A cut group gets a scale on each side. Power-of-two ones round its values as before."""
    layer = random_layer(200, 18432, device, power_of_two_scales=True)
    x = activations(tokens, 18432, device=device)
    total = sum(
        assert_layer(layer.shard(1, at, at + 576), x[:, at : at + 576]).float()
        for at in range(0, 18432, 576)
    )
    assert (total - layer(x)).norm() < 0.003 * total.norm()


def test_shard_of_a_shard(device):
    layer = random_layer(512, 512, device)
    twice = layer.shard(0, 100, 500).shard(1, 48, 512).shard(0, 60, 200).shard(1, 96, 400)
    once = layer.shard(0, 160, 300).shard(1, 144, 448)
    assert (twice.n_offset, twice.k_offset) == (32, 16)
    assert_same_bits(tuple(twice.state_dict().values()), tuple(once.state_dict().values()))


def test_bad_construction():
    with pytest.raises(ValueError, match="in_features is 100"):
        Fp8BlockLinear(100, 8)
    with pytest.raises(ValueError, match="start and stop are 8 and 64, expected rising multiples"):
        Fp8BlockLinear(128, 8).shard(1, 8, 64)

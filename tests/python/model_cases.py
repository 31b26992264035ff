"""Tiny random models, and checkpoints of them that other libraries' code writes."""

import copy
import json
import re
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from weight_cases import packer

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.06,
}
_DENSE = _SIZES | {"head_dim": 64}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_LATENT = _SIZES | _EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 128}
_LATENT |= {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
_LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
_VISION = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
_VISION |= {"out_hidden_size": 128, "deepstack_visual_indexes": [], "num_position_embeddings": 16}
_MARKS = {"image_token_id": 90, "video_token_id": 91, "vision_start_token_id": 92}

_CONFIGS = {
    "Qwen3": _DENSE | {"tie_word_embeddings": True},
    "Qwen3Moe": _DENSE | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "Qwen3VL": {"text_config": _DENSE | {"rope_parameters": _ROPE}, "vision_config": _VISION},
    "DeepseekV2": _LATENT | {"q_lora_rank": None},
    "DeepseekV3": _LATENT | {"q_lora_rank": 128, "n_group": 2, "topk_group": 1},
    "Qwen3VLMoe": {
        "text_config": _DENSE | _EXPERTS | {"num_experts": 4, "rope_parameters": _ROPE},
        "vision_config": _VISION,
    },
    "Llama": _DENSE | {"attention_bias": True, "mlp_bias": True},
    "Mistral": _DENSE | {"sliding_window": None, "head_dim": 128},
    "Qwen2": _DENSE,
    "Mixtral": _DENSE | {"num_local_experts": 4},
    "Starcoder2": _SIZES,
    "Mamba": _SIZES | {"time_step_rank": 32},
    "HunYuanMoEV1": _DENSE | {"num_experts": 4},
    "BigBird": _SIZES | {"is_decoder": True, "sep_token_id": 3},
    "NomicBert": _SIZES,
}
ARCHITECTURES = list(_CONFIGS)[:5]


def tiny(name, dtype=torch.float16, **changes):
    sees = "VL" in name
    options = copy.deepcopy(_CONFIGS[name]) | changes | (_MARKS if sees else {})
    config = getattr(transformers, f"{name}Config")(**options)
    head = "MaskedLM" if name.endswith("Bert") else "CausalLM"
    kind = getattr(transformers, f"{name}For{'ConditionalGeneration' if sees else head}")
    model = kind._from_config(config, dtype=dtype).eval()
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1:  # Ones and zeros would hide a norm or a bias that is dropped.
            tensor.add_(0.2 * torch.randn_like(tensor) * (1 if "norm" in key else 0.2))
    return model


def inputs_of(model, device="cpu"):
    ids = torch.randint(3, 90, (8, 12), generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": ids}
    if hasattr(model.config, "vision_config"):
        ids[0, 3], ids[0, 4:8] = 92, 90
        pixels = torch.randn(16, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(2))
        inputs |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (ids == 90).int()
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@torch.no_grad()
def logits_of(model):
    return model(**inputs_of(model, model.device)).logits.double().cpu()


def assert_close_logits(actual, expected, bound):
    """For most tokens: noise may send a few to another expert, which the later ones then see."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isfinite().all()
    assert errors.quantile(0.75) < bound, errors.quantile(torch.linspace(0, 1, 5).double())


class Folder:
    """A checkpoint to edit."""

    def __init__(self, path, model=None):
        self.path = path
        if model is not None:
            model.save_pretrained(path)
        self.config = json.loads((path / "config.json").read_text())
        stored = load_file(path / "model.safetensors")
        self.tensors = {key: tensor.clone() for key, tensor in stored.items()}

    def linears(self):
        """Those that quantizers take: not embeddings, routers or the head."""
        pattern = r"(.*(_proj|_mqa|\.qkv|attn\.proj|_fc\d|\.w\d))\.weight"
        return [match[1] for key in self.tensors if (match := re.fullmatch(pattern, key))]

    def write(self, path=None):
        path = path or self.path
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(self.config))
        tensors = {key: tensor.detach().contiguous() for key, tensor in self.tensors.items()}
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        return path


def quantized_pair(name, writer, root):
    """A quantized checkpoint, and in FP32 the twin that has its values and no transforms."""
    model = tiny(name)
    folder, twin = Folder(root / "quantized", model), Folder(root / "quantized")
    values, folder.config["quantization_config"] = WRITERS[writer](folder)
    twin.tensors |= {f"{linear}.weight": weight for linear, weight in values.items()}
    folder.write()
    return folder, type(model).from_pretrained(twin.write(root / "twin"), dtype=torch.float32)


def with_transformers(folder):
    """Its quantizer leaves a weight alone whose sides are no multiples of 128."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config()
    quantizer, values = Fp8Quantize(types.SimpleNamespace(quantization_config=config)), {}
    for linear in folder.linears():
        folder.tensors |= quantizer.convert(
            {f"{linear}.weight": folder.tensors[f"{linear}.weight"]}
        )
        if (scales := folder.tensors.get(f"{linear}.weight_scale_inv")) is not None:
            spread = torch.kron(scales, torch.ones(128, 128))
            values[linear] = folder.tensors[f"{linear}.weight"].float() * spread
    return values, json.loads(config.to_json_string())


def _tree_of_linears(folder):
    tree = torch.nn.Module()
    for name in folder.linears():
        *path, own = name.split(".")
        parent = tree
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(1, 1, bias=False)
        linear.weight.data = folder.tensors.pop(f"{name}.weight").float()
        linear.out_features, linear.in_features = linear.weight.shape
        parent.add_module(own, linear)
    return tree


def _calibrate(linear):
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, weight = linear.quantization_scheme, linear.weight.data
    rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size)
    rows = len(weight) if scheme.weights.strategy == "tensor" else rows
    sizes = rows, columns or weight.shape[1]
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], sizes, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    ranges = {"weight": (low, high, scheme.weights)}
    if hasattr(linear, "input_scale"):
        ranges["input"] = torch.tensor([-6.0]), torch.tensor([7.0]), scheme.input_activations
    for kind, arguments in ranges.items():
        for name, value in zip(("scale", "zero_point"), calculate_qparams(*arguments), strict=True):
            if (held := getattr(linear, f"{kind}_{name}", None)) is not None:
                held.data.copy_(value.reshape(held.shape))


def with_compressed_tensors(preset, transforms=None, **input_changes):
    @torch.no_grad()
    def write(folder):
        library = pytest.importorskip("compressed_tensors")
        from compressed_tensors import quantization, transform

        names, tree = folder.linears(), _tree_of_linears(folder)
        if transforms:
            transform.apply_transform_config(
                tree, transform.TransformConfig(config_groups=transforms)
            )
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        for name, value in input_changes.items():
            setattr(scheme.input_activations, name, value)
        config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
        quantization.apply_quantization_config(tree, config)
        values = {}
        for name in names:
            linear = tree.get_submodule(name)
            _calibrate(linear)
            own = linear.quantization_scheme
            linear.quantization_scheme = own.model_copy(update={"input_activations": None})
            values[name] = linear(torch.eye(linear.in_features)).T
            linear.quantization_scheme = own
            if (bias := folder.tensors.get(f"{name}.bias")) is not None:
                _turn_bias(linear, bias)
        compressor = library.ModelCompressor.from_pretrained_model(tree)
        compressor.compress_model(tree)
        compressor.update_config(folder.path)
        # Tied tensors are stored once.
        state = {
            id(tensor): key for key, tensor in reversed(tree.state_dict(keep_vars=True).items())
        }
        folder.tensors |= {key: tree.state_dict()[key].clone() for key in state.values()}
        return values, Folder(folder.path).config["quantization_config"]

    return write


def _turn_bias(linear, bias):
    """So that an output transform turns it back."""
    for name, turn in linear.named_children():
        if name.endswith("_output"):
            bias.copy_(torch.linalg.solve(turn(torch.eye(len(bias))).T, bias.float()))


def _rounded(weight, group_size=64):
    """Values, scales and zero points. None of those is 0, which AutoGPTQ cannot pack."""
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(1, 15)
    values = (((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales
    return values.flatten(1), scales[..., 0], zeros[..., 0]


def with_packer(module, pack, config):
    def write(folder):
        values = {}
        with pytest.MonkeyPatch.context() as patch:
            library = packer(patch, module)
            patch.setattr(library, "get_best_device", lambda: "cpu", raising=False)
            for name in folder.linears():
                weight = folder.tensors.pop(f"{name}.weight")
                order = torch.arange(weight.shape[1])
                if config.get("desc_act"):  # As it is the same for q, k and v, they merge.
                    order = torch.randperm(len(order), generator=torch.Generator().manual_seed(3))
                rounded, scales, zeros = _rounded(weight[:, order])
                linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
                linear.weight.data = values[name] = rounded[:, order.argsort()]
                layer = pack(library, linear, scales, zeros, order.argsort().int() // 64)
                folder.tensors |= layer.state_dict(prefix=f"{name}.")
        return values, config

    return write


def _awq(library, linear, scales, zeros, _):
    return library.WQLinear_GEMM.from_linear(linear, 4, 64, False, scales.T, zeros.T)


def _gptq(library, linear, scales, zeros, groups):
    layer = library.QuantLinear(4, 64, linear.in_features, linear.out_features, False)
    layer.pack(linear, scales, zeros, groups)
    return layer


def _turns(kind, targets, sides, **options):
    """A transform of each side, which the weight undoes."""
    apply = []
    for side in sides:
        pair = [side, f"weight_{side}"][:: 1 if side == "input" else -1]
        apply += [
            {
                "targets": targets,
                "ignore": ["lm_head", "re:.*gate$"],
                "location": location,
                "inverse": inverse,
            }
            for location, inverse in zip(pair, (False, True), strict=True)
        ]
    return {"type": kind, "apply": apply, **options}


_AUTOGPTQ = "auto_gptq.nn_modules.qlinear.qlinear_cuda"
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
WRITERS = {
    "fp8-block": with_transformers,
    "ct-block": with_compressed_tensors("FP8_BLOCK"),
    "ct-fp8-dynamic": with_compressed_tensors("FP8_DYNAMIC"),
    "ct-fp8-static": with_compressed_tensors("FP8"),
    "ct-w8a8": with_compressed_tensors("W8A8"),
    "ct-w8a8-static-asymmetric": with_compressed_tensors(
        "W8A8", dynamic=False, strategy="tensor", symmetric=False, observer="minmax"
    ),
    "ct-w8a16": with_compressed_tensors("W8A16"),
    "ct-w4a16": with_compressed_tensors("W4A16"),
    "ct-w4a16-asymmetric": with_compressed_tensors("W4A16_ASYM"),
    "ct-block-hadamard": with_compressed_tensors(
        "FP8_BLOCK", {"R4": _turns("hadamard", ["re:.*down_proj$"], ["input"])}
    ),
    "ct-w4a16-random-transforms": with_compressed_tensors(
        "W4A16",
        {
            "v": _turns("random-hadamard", ["Linear"], ["input"], randomize=True),
            "u": _turns("hadamard", ["Linear"], ["output"], head_dim=32),
        },
    ),
    "awq": with_packer(
        "awq.modules.linear.gemm",
        _awq,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    ),
    "gptq": with_packer(_AUTOGPTQ, _gptq, _GPTQ),
    "gptq-act-order": with_packer(_AUTOGPTQ, _gptq, _GPTQ | {"desc_act": True}),
}

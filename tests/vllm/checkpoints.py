"""Small random checkpoints in each format, with the same model in float64 in transformers."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file

import reference
from reference import FP8
from scaled_cases import codes
from weight_cases import awq_tensors, random_weight, words

INPUT_SCALES, INPUT_ZERO_POINT = {FP8: 0.02, torch.int8: 0.06}, -7
# Limits on a whole model's relative error. Its reference does not round activations.
FP8_ERROR, BF16_ERROR = 0.12, 0.025
_COMMON = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "dtype": "bfloat16"}
# Two ranks cut a block of each weight, and some parts end inside one. Every token takes all
# experts, so that no rounding changes its route.
QWEN = _COMMON | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "attention_bias": True,
    "intermediate_size": 320,
    "mlp_only_layers": [0],
    "moe_intermediate_size": 448,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
DENSE = _COMMON | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "intermediate_size": 384,
}
DEEPSEEK = _COMMON | {
    "model_type": "deepseek_v2",
    "architectures": ["DeepseekV2ForCausalLM"],
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 384,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.5,
}


@dataclass(frozen=True)
class Format:
    config: dict
    make: Callable  # From channels and width to tensors, and their values.
    code: torch.dtype | None = None  # Of the activations.
    group: int | None = None
    static: bool = False
    shifted: bool = False
    power_of_two_scales: bool = False
    has_experts: bool = True

    @property
    def model_error(self):
        return FP8_ERROR if self.code else BF16_ERROR

    def rounded(self, x, offset):
        """As a GEMM takes its input."""
        if self.code is None:
            return x.double()
        if self.static:
            scale = torch.tensor(INPUT_SCALES[self.code])
            zero = INPUT_ZERO_POINT * self.shifted
            return (reference.encode(x, scale, self.code, zero).double() - zero) * scale
        offset *= bool(self.group)
        found, scales, *zeros = reference.quantize_rows(
            x, self.group, self.code, self.shifted, self.power_of_two_scales, offset=offset
        )
        scales = reference.spread(scales, x.shape, (1, self.group or 1), (0, offset))
        return (found.double() - sum(zeros)) * scales


def _eight_bit(dtype, block, channels, width, name="weight_scale", static=False, shifted=False):
    grid = {"block": (-(-channels // 128), -(-width // 128)), "channel": (channels, 1)}
    scales = 0.004 / width**0.5 * 2 ** (2 * torch.rand(grid.get(block, ())))
    tensors = {"weight": codes((channels, width), dtype, "cpu"), name: scales}
    if static:
        tensors["input_scale"] = torch.tensor(INPUT_SCALES[dtype])
    if static and shifted:
        tensors["input_zero_point"] = torch.tensor([INPUT_ZERO_POINT], dtype=torch.int8)
    if block == "block":
        scales = reference.spread(scales, (channels, width), (128, 128))
    return tensors, tensors["weight"].double() * scales


def _packed(layout, bits, group, zero_points, channels, width):
    weight = random_weight(channels, width, "cpu", f"int{bits}", group, zero_points)
    weight.scales = (weight.scales * 32 / width**0.5).bfloat16()
    if layout == "awq":
        return awq_tensors(weight), weight.values()
    if layout == "gptq":
        stored_zeros = torch.full(weight.scales.T.shape, 2 ** (bits - 1) - 1)
        tensors = {
            "qweight": words(weight.codes.T, bits, 0),
            "scales": weight.scales.T.contiguous(),
            "qzeros": words(stored_zeros, bits, 1),
            "g_idx": weight.groups().int(),
        }
        return tensors, weight.values()
    tensors = {
        "weight_packed": words(weight.codes, bits, 1),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor([channels, width]),
    }
    if zero_points:
        tensors["weight_zero_point"] = words(weight.zero_points, bits, 0)
    return tensors, weight.values()


def _fp8(block, static=False, **options):
    config = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    config["ignored_layers"] = ["model.layers.1.mlp.gate"]
    name = "weight_scale_inv" if block == "block" else "weight_scale"
    if block == "block":
        config |= {"weight_block_size": [128, 128]} | options
    make = functools.partial(_eight_bit, FP8, block, name=name, static=static)
    return Format(
        config, make, FP8, 128 if block == "block" else None, static, False, bool(options)
    )


def _compressed_config(stored_as, weights, inputs):
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        },
    }


def _compressed(dtype, block, inputs, shifted=False):
    kind = {"num_bits": 8, "type": "float" if dtype == FP8 else "int"}
    weights = kind | {
        "strategy": block,
        "block_structure": [128, 128] if block == "block" else None,
    }
    static, group = inputs == "tensor", 128 if inputs == "group" else None
    rule = {
        "strategy": inputs,
        "dynamic": not static,
        "symmetric": not shifted,
        "group_size": group,
    }
    config = _compressed_config(f"{kind['type']}-quantized", weights, inputs and kind | rule)
    make = functools.partial(_eight_bit, dtype, block, static=static, shifted=shifted)
    has_experts = dtype == FP8 and bool(inputs)
    return Format(config, make, inputs and dtype, group, static, shifted, False, has_experts)


def _weight_only(layout, bits, group, zero_points=False):
    config = {"quant_method": layout, "bits": bits, "group_size": group}
    config |= {"zero_point": True} if layout == "awq" else {"sym": True, "desc_act": False}
    if layout == "gptq":  # vLLM's Qwen3-MoE does not know gate_up_proj by its parts at first.
        parts = ["self_attn", "gate_up_proj", "gate_proj", "up_proj", "down_proj"]
        config["modules_in_block_to_quantize"] = parts
    if layout == "pack-quantized":
        strategy = (
            {"strategy": "channel"} if group < 0 else {"strategy": "group", "group_size": group}
        )
        weights = {"num_bits": bits, "type": "int", "symmetric": not zero_points} | strategy
        config = _compressed_config(layout, weights, None)
    make = functools.partial(_packed, layout, bits, group, zero_points)
    return Format(config, make, has_experts=bits == 4)


FORMATS = {
    "fp8-block": _fp8("block"),
    "fp8-block-ue8m0": _fp8("block", scale_fmt="ue8m0"),
    "fp8-tensor": _fp8("tensor"),
    "fp8-static": _fp8("tensor", static=True),
    "ct-fp8-block": _compressed(FP8, "block", "group"),
    "ct-fp8-dynamic": _compressed(FP8, "channel", "token"),
    "ct-fp8-static": _compressed(FP8, "tensor", "tensor"),
    "ct-fp8-w8a16": _compressed(FP8, "channel", None),
    "ct-fp8-block-w8a16": _compressed(FP8, "block", None),
    "ct-int8": _compressed(torch.int8, "channel", "token"),
    "ct-int8-shifted": _compressed(torch.int8, "channel", "token", shifted=True),
    "ct-int8-static-shifted": _compressed(torch.int8, "tensor", "tensor", shifted=True),
    "ct-w4a16": _weight_only("pack-quantized", 4, 128),
    "ct-w4a16-zeros": _weight_only("pack-quantized", 4, 64, zero_points=True),
    "ct-w4a16-channel": _weight_only("pack-quantized", 4, -1, zero_points=True),
    "ct-w8a16": _weight_only("pack-quantized", 8, -1),
    "awq": _weight_only("awq", 4, 128, zero_points=True),
    "gptq": _weight_only("gptq", 4, 128),
    "gptq-channel": _weight_only("gptq", 4, -1),
    "gptq-8": _weight_only("gptq", 8, 32),
}


class Checkpoint:
    def __init__(self, folder, sizes, format_name, seed=0, quantization=None, extra_tensors=None):
        torch.manual_seed(seed)
        self.folder, self.format = str(folder), FORMATS[format_name]
        if sizes is QWEN and not self.format.has_experts:
            sizes = sizes | {key: DENSE[key] for key in ("model_type", "architectures")}
        config = transformers.AutoConfig.for_model(**sizes)
        self.reference = transformers.AutoModel.from_config(config, experts_implementation="eager")
        self.reference.double().requires_grad_(False)
        self.tensors = {"lm_head.weight": torch.randn(256, 256).bfloat16() / 16}
        for name, values in self.reference.named_parameters(prefix="model"):
            self._fill(name, values)
        self.tensors |= extra_tensors or {}

        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        described = sizes | {"quantization_config": self.format.config | (quantization or {})}
        (folder / "config.json").write_text(json.dumps(described))

    def _fill(self, name, values):
        module, _, kind = name.rpartition(".")
        if module.endswith("experts"):
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
            for expert, stacked in enumerate(values):
                for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True):
                    self._fill(f"{module}.{expert}.{part}.weight", matrix)
        elif "_proj" in module and kind == "weight":
            tensors, exact = self.format.make(*values.shape)
            self.tensors |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
            values.copy_(exact)
        elif name.endswith("o_proj.bias"):  # vLLM's Qwen has none.
            values.zero_()
        else:
            spread = 1 if "embed" in module else 0.1
            self.tensors[name] = (
                ("norm" in module) + spread * torch.randn(values.shape)
            ).bfloat16()
            values.copy_(self.tensors[name])

"""vLLM's configs, which parse a checkpoint's description, with our methods where we have one."""

import inspect
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig, auto_awq, auto_gptq, fp8
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from quantern._outputs import ACTIVATION_DTYPES, BLOCK, WHOLE
from quantern.vllm_plugin import engine, schemes
from quantern.vllm_plugin.experts import moe_method
from quantern.vllm_plugin.linear import linear_method
from quantern.vllm_plugin.opt_in import logger
from quantern.vllm_plugin.schemes import Scheme, Unsupported
from quantern.weight_only.packed import FP8

# Later versions of vLLM name their ways to match layers, and drop g_idx before loading.
_HAS_MATCH_MODES = "match_mode" in inspect.signature(is_layer_skipped).parameters
_LOADS_G_IDX = not hasattr(QuantizationConfig, "get_checkpoint_weight_mapper")

_BLOCKS, _CHANNELS, _TENSOR = (BLOCK, BLOCK), (1, WHOLE), (WHOLE, WHOLE)


class _OnQuantern(QuantizationConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        """None where the layer is not quantized."""
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, (LinearBase, RoutedExperts)):
            # This is the first hook that sees the engine's config.
            config = get_current_vllm_config()
            engine.configure(config)
            is_linear = isinstance(layer, LinearBase)
            try:
                if (is_linear or not engine.moe_obstacle(config)) and (
                    scheme := self.scheme_of(layer, prefix)
                ):
                    if layer.params_dtype not in ACTIVATION_DTYPES:
                        raise Unsupported(f"the dtype {layer.params_dtype}")
                    return (linear_method if is_linear else moe_method)(scheme, layer)
            except Unsupported as reason:
                kind = "linears" if is_linear else "MoE layers"
                logger.info_once("Quantern leaves to vLLM: %s with %s.", kind, str(reason))
        return super().get_quant_method(layer, prefix)


class Fp8Config(_OnQuantern, fp8.Fp8Config):
    power_of_two_scales = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        parsed = super().from_config(config)
        parsed.power_of_two_scales = config.get("scale_fmt") == "ue8m0"
        return parsed

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        mode = {"match_mode": self.ignored_layers_match_mode} if _HAS_MATCH_MODES else {}
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping, **mode):
            return None
        if isinstance(layer, RoutedExperts) and self.store_dtype not in (None, "fp8"):
            raise Unsupported(f"{self.store_dtype} weights")
        if self.weight_block_size is None:
            static = self.activation_scheme == "static"
            return schemes.eight_bit(FP8, "weight_scale", _TENSOR, static_input=static)
        if tuple(self.weight_block_size) != _BLOCKS:
            raise Unsupported(f"blocks of {self.weight_block_size}")
        return schemes.eight_bit(
            FP8, "weight_scale_inv", _BLOCKS, power_of_two_scales=self.power_of_two_scales
        )


class AwqConfig(_OnQuantern, auto_awq.AutoAWQConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        mode = {"match_mode": "substring"} if _HAS_MATCH_MODES else {"skip_with_substr": True}
        if is_layer_skipped(
            prefix, self.modules_to_not_convert, self.packed_modules_mapping, **mode
        ):
            return None
        if not self.zero_point:
            raise Unsupported("AWQ weights without zero points")
        return schemes.awq(self.group_size)


class GptqConfig(_OnQuantern, auto_gptq.AutoGPTQConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        # These apply the checkpoint's rules for single layers, and pass on a config or skip it.
        if isinstance(layer, LinearBase):
            own = gptq_utils.get_linear_quant_method(self, layer, prefix, lambda config: config)
        else:
            is_listed = getattr(gptq_utils, "is_moe_layer_gptq_quantized", None)
            if is_listed and not is_listed(prefix, self.modules_in_block_to_quantize):
                return None
            own = auto_gptq.get_moe_quant_method(self, layer, prefix, lambda config, _: config)
        if not isinstance(own, GptqConfig):
            return None
        if own.desc_act:
            raise Unsupported("act-order")
        return schemes.gptq(own.weight_bits, own.group_size, _LOADS_G_IDX)


class CompressedTensorsConfig(_OnQuantern, compressed_tensors.CompressedTensorsConfig):
    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            names = [f"{prefix}.0.{part}" for part in parts]
        first, *others = (self.get_scheme_dict(layer, name) for name in names)
        if not first or not first.get("weights") or any(other != first for other in others):
            return None
        if self.transform_config or first.get("output_activations"):
            raise Unsupported("transforms or quantized outputs")
        if scheme := _compressed(first["weights"], first["input_activations"], first["format"]):
            return scheme
        raise Unsupported(f"this {first['format']} scheme of {first['weights'].num_bits} bits")


def _compressed(weights: Any, inputs: Any, stored_as: str) -> Scheme | None:
    if stored_as == "pack-quantized":
        if weights.actorder == "group":
            raise Unsupported("act-order")
        group = {"group": weights.group_size, "channel": WHOLE}.get(weights.strategy)
        if inputs or not group or weights.type != "int" or weights.num_bits not in (4, 8):
            return None
        return schemes.pack_quantized(weights.num_bits, group, weights.symmetric)

    plain = stored_as in ("float-quantized", "int-quantized", "naive-quantized")
    dtype = FP8 if weights.type == "float" else torch.int8
    grids = {"tensor": _TENSOR, "channel": _CHANNELS}
    if dtype == FP8 and tuple(weights.block_structure or ()) == _BLOCKS:
        grids["block"] = _BLOCKS
    block = grids.get(weights.strategy)
    if not (plain and block and weights.num_bits == 8 and weights.symmetric):
        return None
    if inputs is None:
        scheme = schemes.eight_bit(dtype, "weight_scale", block, weight_only=True)
        return scheme if dtype == FP8 else None

    if block == _BLOCKS:
        fits = inputs.dynamic and inputs.group_size == BLOCK
    else:
        fits = inputs.strategy in (("tensor", "token") if inputs.dynamic else ("tensor",))
    alike = (inputs.type, inputs.num_bits) == (weights.type, 8)
    if not (fits and alike and (inputs.symmetric or dtype != FP8)):
        return None
    options = {"static_input": not inputs.dynamic, "input_zero_points": not inputs.symmetric}
    return schemes.eight_bit(dtype, "weight_scale", block, **options)


CONFIGS = {
    "fp8": Fp8Config,
    "compressed-tensors": CompressedTensorsConfig,
    "awq": AwqConfig,
    "gptq": GptqConfig,
}

"""vLLM's routed experts on Quantern's layer. Routing and reductions remain vLLM's."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

import quantern
from quantern._calls import gemm_flags
from quantern._gradients import call
from quantern._outputs import BLOCK, WHOLE
from quantern.moe import MOE
from quantern.nn._stored import K_STEP
from quantern.vllm_plugin.parameters import accept_unread, hold, one_for_each_block, refining
from quantern.vllm_plugin.schemes import Scheme, Unsupported
from quantern.weight_only.packed import FP8

_MOST_EXPERTS, _MOST_CHOICES = 1024, 32
# vLLM's names for the two weights, with the number of projections in each.
_PARTS = {"w13": 2, "w2": 1}


def _check_supported(layer: Any) -> None:
    moe = layer.moe_config
    variants = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")
    obstacles = {
        "all-to-all dispatch": moe.moe_parallel_config.use_all2all_kernels,
        "sequence parallelism": moe.is_sequence_parallel,
        "another activation than SwiGLU": moe.activation.value != "silu"
        or any(getattr(layer, name, None) is not None for name in variants),
        "biases": moe.has_bias,
        "router weights on their input": layer.apply_router_weight_on_input,
        "substituted experts": getattr(moe, "require_partial_expert_execution", False),
        f"over {_MOST_EXPERTS} experts": moe.num_experts > _MOST_EXPERTS,
        f"over {_MOST_CHOICES} experts for a token": moe.experts_per_token > _MOST_CHOICES,
        f"sizes that are not multiples of {K_STEP}": moe.hidden_dim % K_STEP
        or moe.intermediate_size_per_partition % K_STEP,
    }
    for name, applies in obstacles.items():
        if applies:
            raise Unsupported(name)


def _trimmed(dim: int, extent: int) -> Callable[..., Tensor]:
    """vLLM divides a tensor evenly among the ranks, so a last, short block repeats less."""
    return lambda layer, tensor, *args, **kwargs: tensor.narrow(dim, 0, extent)


class _MoEMethod(FusedMoEMethodBase):
    """Creates a scheme's parameters, as the checkpoint lays them out."""

    def __init__(self, scheme: Scheme, layer: Any) -> None:
        super().__init__(layer.moe_config)
        _check_supported(layer)
        hidden, own = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        rows, columns = scheme.scales.rows, scheme.scales.columns
        self.stored, self.schemes = scheme, dict.fromkeys(_PARTS, scheme)
        if self.moe.tp_size > 1 and columns != WHOLE:
            self.schemes["w13"] = scheme.refined(math.gcd(rows, own), columns)
            self.schemes["w2"] = scheme.refined(rows, math.gcd(columns, own))
        self.shapes = {"w13": (own, hidden), "w2": (hidden, own)}
        for name, (channels, width) in self.shapes.items():
            self.schemes[name].check_shape([channels], width)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def add(name: str, data: Tensor, **attributes: Any) -> None:
            held = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, held)
            set_weight_attrs(held, extra_weight_attrs | attributes)

        for weight, scheme in self.schemes.items():
            channels, width = self.shapes[weight]
            for stored, fine in zip(self.stored.matrices, scheme.matrices, strict=True):
                name = f"{weight}_{fine.name}"
                if fine.rows == WHOLE:
                    shape = [num_experts, 2] if weight == "w13" else [num_experts]
                    add(name, fine.empty(shape, params_dtype, torch.nan), quant_method="tensor")
                    continue
                shape = fine.shape(channels, width)
                sharded_dim = -1 if (weight == "w2") != fine.transposed else -2
                trim = _trimmed(sharded_dim, shape[sharded_dim] * self.moe.tp_size)
                shape[fine.transposed] *= _PARTS[weight]
                fill = torch.nan if fine is scheme.scales else None
                add(
                    name,
                    fine.empty([num_experts, *shape], params_dtype, fill),
                    weight_loader=refining(extra_weight_attrs["weight_loader"], stored, fine, trim),
                    is_transposed=fine.transposed,
                    quant_method="channel" if fine.columns == WHOLE else "group",
                )
            # Experts find a scale for each token, also where the checkpoint has static ones.
            for name in scheme.unread + ("input_scale",) * scheme.static_input:
                accept_unread(layer, f"{weight}_{name}")


class QuanternFp8MoEMethod(_MoEMethod):
    def __init__(self, scheme: Scheme, layer: Any) -> None:
        if scheme.codes.dtype != FP8:
            raise Unsupported("INT8 weights")
        super().__init__(scheme, layer)
        start = self.moe.tp_rank * self.moe.intermediate_size_per_partition
        self.offset = start % BLOCK if scheme.has_blocks else 0
        self.is_derived = scheme.per_tensor or self.schemes["w2"] != scheme
        suffix = "kernel_scales" if self.is_derived else scheme.scales.name
        self.scale_names = [f"{weight}_{suffix}" for weight in _PARTS]

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_derived:
            return
        (own, hidden), experts = self.shapes["w13"], len(layer.w2_weight)
        gate_up, down = (self.stored.scales.read(layer, f"{weight}_") for weight in _PARTS)
        if self.stored.per_tensor:
            gate_up = gate_up.repeat_interleave(own, 1)[..., None]
            down = down.view(experts, 1, 1).repeat(1, hidden, 1)
        else:
            blocks = one_for_each_block(self.offset, own, self.schemes["w2"].scales.columns)
            gate_up = gate_up.unflatten(1, (2, -1))[:, :, blocks].flatten(1, 2)
            down = down[..., blocks]
        for name, scales in zip(self.scale_names, (gate_up, down), strict=True):
            hold(layer, name, scales.contiguous())

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Tensor:
        """vLLM runs shared experts itself, through their linears."""
        return quantern.fp8_moe(
            x,
            topk_ids,
            topk_weights,
            layer.w13_weight,
            getattr(layer, self.scale_names[0]),
            layer.w2_weight,
            getattr(layer, self.scale_names[1]),
            expert_map=layer.expert_map,
            intermediate_offset=self.offset,
            power_of_two_scales=self.stored.power_of_two_scales,
        )


class QuanternWeightOnlyMoEMethod(_MoEMethod):
    """The packed weights take the place of the codes. The scales stay, for a reload to fill."""

    def __init__(self, scheme: Scheme, layer: Any) -> None:
        if scheme.bits != 4:
            raise Unsupported("8-bit weights and 16-bit input")
        super().__init__(scheme, layer)
        self.names = [f"{weight}_{scheme.codes.name}" for weight in _PARTS]
        self.formats: list[int] = []

    def process_weights_after_loading(self, layer: Any) -> None:
        self.formats = []
        for name, (weight, scheme) in zip(self.names, self.schemes.items(), strict=True):
            tensors = [
                stored.read(layer, f"{weight}_").unflatten(1, (_PARTS[weight], -1))
                for stored in scheme.matrices
            ]
            grid, width = tensors[0].shape[:2], self.shapes[weight][1]
            for place in itertools.product(*map(range, grid)):
                packed = scheme.pack(width, *(tensor[place] for tensor in tensors))
                if place == (0, 0):
                    stacked = packed.data.new_empty(*grid, *packed.data.shape)
                stacked[place] = packed.data
            self.formats += packed.format
            hold(layer, name, stacked)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Tensor:
        gate_up, down = (getattr(layer, name) for name in self.names)
        experts = gate_up, None, down, None, layer.expert_map, 0, self.formats
        flags = gemm_flags(quantern.Overlap.NONE)
        out: Tensor = call(MOE, x, topk_ids, topk_weights, *experts, flags)
        return out


def moe_method(scheme: Scheme, layer: Any) -> _MoEMethod:
    kind = QuanternWeightOnlyMoEMethod if scheme.weight_only else QuanternFp8MoEMethod
    return kind(scheme, layer)

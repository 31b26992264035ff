"""vLLM's linear layers on Quantern's GEMMs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear

import quantern
from quantern._outputs import BLOCK, WHOLE
from quantern.vllm_plugin.parameters import accept_unread, hold, one_for_each_block, refining
from quantern.vllm_plugin.schemes import Scheme, Stored, Unsupported
from quantern.weight_only.packed import FP8, Format

# For these we know where in the checkpoint a shard starts.
_KNOWN_LOADERS = {
    kind.weight_loader_v2
    for kind in (
        linear.ColumnParallelLinear,
        linear.MergedColumnParallelLinear,
        linear.QKVParallelLinear,
        linear.RowParallelLinear,
    )
}


def _refuse_ragged_parts(
    layer: Any, scales: Tensor, loaded_shard_id: int | str | tuple[int, ...] | None = None
) -> Tensor:
    sizes = list(getattr(layer, "output_sizes", []))
    sizes[1:] = (size // getattr(layer, "num_kv_head_replicas", 1) for size in sizes[1:])
    is_one_part = isinstance(loaded_shard_id, (int, str))
    if layer.weight_block_size and not is_one_part and any(size % BLOCK for size in sizes[:-1]):
        raise ValueError(
            f"{layer.prefix} is stored as one weight with parts of {sizes} channels, expected"
            f" multiples of {BLOCK} for block scales"
        )
    return scales


class _LinearMethod(linear.LinearMethodBase):
    """Creates a scheme's parameters, as the checkpoint lays them out."""

    def __init__(self, scheme: Scheme, layer: Any) -> None:
        self.parts: list[int] = getattr(layer, "output_partition_sizes", [layer.output_size])
        self.width: int = getattr(layer, "input_size_per_partition", layer.input_size)
        if getattr(layer, "padding_size", 0):
            raise Unsupported("padded outputs")

        rows, columns = scheme.scales.rows, scheme.scales.columns
        inner_ends = self.parts if sum(self.parts) != layer.output_size else self.parts[:-1]
        if scheme.has_blocks and any(part % BLOCK for part in inner_ends):
            rows = math.gcd(BLOCK, *self.parts)
        if columns != WHOLE and self.width != layer.input_size:
            columns = math.gcd(columns, self.width)
        self.stored, self.scheme = scheme, scheme.refined(rows, columns)
        self.scheme.check_shape(self.parts, self.width)
        loader = getattr(type(layer), "weight_loader_v2", None)
        if self.scheme != scheme and loader not in _KNOWN_LOADERS:
            raise Unsupported("a loader of their own and shards that cut a block")

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        scheme, loader = self.scheme, extra_weight_attrs["weight_loader"]
        # vLLM's loaders and its MLA layer read these.
        layer.input_size_per_partition = self.width
        blocks = [scheme.scales.rows, scheme.scales.columns]
        layer.weight_block_size = blocks if scheme.has_blocks else None

        def add(name: str, kind: type, data: Tensor, **options: Any) -> None:
            layer.register_parameter(name, kind(data=data, **{"weight_loader": loader} | options))

        def add_for_each_part(name: str, fill: float, dtype: torch.dtype) -> None:
            data = torch.full([len(self.parts)], fill, dtype=dtype)
            add(name, parameter.PerTensorScaleParameter, data)

        for stored, fine in zip(self.stored.matrices, scheme.matrices, strict=True):
            if fine.rows == WHOLE:
                add_for_each_part(fine.name, torch.nan, torch.float32)
                continue
            kind, options = self._parameter_kind(fine)
            # NaN, so that a layer whose scales were never loaded cannot give plausible numbers.
            fill = torch.nan if fine is scheme.scales else None
            data = fine.empty(fine.shape(sum(self.parts), self.width), params_dtype, fill)
            own_loader = refining(loader, stored, fine, _refuse_ragged_parts)
            add(fine.name, kind, data, weight_loader=own_loader, **options)
        for name in scheme.unread:
            accept_unread(layer, name)
        if scheme.static_input:
            add_for_each_part("input_scale", torch.nan, torch.float32)
            if scheme.input_zero_points:
                add_for_each_part("input_zero_point", 0, torch.int32)

    def _parameter_kind(self, stored: Stored) -> tuple[type, dict[str, int]]:
        dims = {"output_dim": int(stored.transposed)}
        has_columns = stored.columns != WHOLE
        if has_columns:
            dims["input_dim"] = int(not stored.transposed)
        if stored is self.scheme.scales and self.scheme.has_blocks:
            return parameter.BlockQuantScaleParameter, dims
        if stored.rows > 1:
            kind = parameter.PackedvLLMParameter if has_columns else parameter.PackedColumnParameter
            return kind, dims | {"packed_dim": dims["output_dim"], "packed_factor": stored.rows}
        if has_columns:
            return parameter.ModelWeightParameter, dims
        return parameter.ChannelQuantScaleParameter, dims

    def _channel_scales(self, layer: Any) -> Tensor:
        """A row for each channel. Merged projections keep their own scales."""
        stored = self.scheme.scales
        scales = stored.read(layer)
        if self.scheme.per_tensor:
            pairs = zip(scales, self.parts, strict=True)
            return torch.cat([scale.expand(part, 1) for scale, part in pairs])
        return scales.repeat_interleave(stored.rows, 0)[: sum(self.parts)]


class _Span(NamedTuple):
    """Channels whose blocks are on one grid, and their rows of scales."""

    start: int
    stop: int
    first_block: int
    end_block: int
    offset: int


@linear.register_weight_loader_v2_supported_method
class QuanternBlockFp8LinearMethod(_LinearMethod):
    def __init__(self, scheme: Scheme, layer: Any) -> None:
        super().__init__(scheme, layer)
        self.is_refined = self.scheme != scheme
        rank = getattr(layer, "tp_rank", 0)
        self.k_offset = rank * self.width % BLOCK if self.width != layer.input_size else 0
        self.columns = one_for_each_block(self.k_offset, self.width, self.scheme.scales.columns)

        ranks = [rank if sum(self.parts) != layer.output_size else 0] * len(self.parts)
        if isinstance(layer, linear.QKVParallelLinear):
            ranks[1:3] = [ranks[0] // layer.num_kv_head_replicas] * 2
        self.rows: list[int] = []
        self.spans: list[_Span] = []
        for part_rank, part in zip(ranks, self.parts, strict=True):
            self._add_part(part_rank * part % BLOCK, part)

    def _add_part(self, offset: int, channels: int) -> None:
        last = self.spans[-1] if self.spans else None
        start, first_block, step = last.stop if last else 0, len(self.rows), self.scheme.scales.rows
        self.rows += [start // step + row for row in one_for_each_block(offset, channels, step)]
        span = _Span(start, start + channels, first_block, len(self.rows), offset)
        if last and offset == 0 and (last.offset + last.stop - last.start) % BLOCK == 0:
            self.spans[-1] = last._replace(stop=span.stop, end_block=span.end_block)
        else:
            self.spans.append(span)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_refined:
            scales = self.scheme.scales.read(layer)
            hold(layer, "block_scales", scales[self.rows][:, self.columns])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        scales = layer.block_scales if self.is_refined else getattr(layer, self.scheme.scales.name)
        if len(self.spans) == 1:
            return self._multiply(x, layer.weight, scales, bias, self.spans[0].offset)
        outputs = [
            self._multiply(
                x,
                layer.weight[start:stop],
                scales[first_block:end_block],
                None if bias is None else bias[start:stop],
                offset,
            )
            for start, stop, first_block, end_block, offset in self.spans
        ]
        return torch.cat(outputs, -1)

    def _multiply(
        self, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, n_offset: int
    ) -> Tensor:
        return quantern.block_fp8_linear(
            x,
            weight,
            scales,
            bias,
            power_of_two_scales=self.scheme.power_of_two_scales,
            n_offset=n_offset,
            k_offset=self.k_offset,
        )


@linear.register_weight_loader_v2_supported_method
class QuanternScaledLinearMethod(_LinearMethod):
    def __init__(self, scheme: Scheme, layer: Any) -> None:
        super().__init__(scheme, layer)
        # MLA reads this weight by multiplying the identity, and casts input to an INT8 weight's.
        if layer.prefix.endswith("kv_b_proj") and (
            scheme.static_input or scheme.codes.dtype != FP8
        ):
            raise Unsupported("the name kv_b_proj, and INT8 or a static input scale")

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.scheme.per_tensor:
            hold(layer, "channel_scales", self._channel_scales(layer))
        if self.scheme.input_zero_points:
            hold(layer, "weight_sums", quantern.weight_sums(layer.weight.data))
        if self.scheme.static_input:
            # Merged projections have one input. Should their scales differ, the widest serves.
            widest = layer.input_scale.data.argmax(0, keepdim=True)
            hold(layer, "merged_input_scale", layer.input_scale.data[widest])
            if self.scheme.input_zero_points:
                hold(layer, "merged_input_zero_point", layer.input_zero_point.data[widest])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        static, shifted = self.scheme.static_input, self.scheme.input_zero_points
        return quantern.scaled_linear(
            x,
            layer.weight,
            layer.channel_scales if self.scheme.per_tensor else layer.weight_scale,
            bias,
            input_scale=layer.merged_input_scale if static else None,
            input_zero_point=layer.merged_input_zero_point if static and shifted else None,
            weight_sums=layer.weight_sums if shifted else None,
        )


@linear.register_weight_loader_v2_supported_method
class QuanternWeightOnlyLinearMethod(_LinearMethod):
    """The packed weight takes the place of the codes. The scales stay, for a reload to fill."""

    format: Format

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, _, *zeros = (stored.read(layer) for stored in self.scheme.matrices)
        packed = self.scheme.pack(self.width, codes, self._channel_scales(layer), *zeros)
        self.format = packed.format
        hold(layer, self.scheme.codes.name, packed.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = quantern.PackedWeight(getattr(layer, self.scheme.codes.name), None, self.format)
        return quantern.weight_only_linear(x, weight, bias)


def linear_method(scheme: Scheme, layer: Any) -> _LinearMethod:
    if scheme.weight_only:
        return QuanternWeightOnlyLinearMethod(scheme, layer)
    if scheme.has_blocks:
        return QuanternBlockFp8LinearMethod(scheme, layer)
    return QuanternScaledLinearMethod(scheme, layer)

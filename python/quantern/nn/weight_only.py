"""The weight-only linear layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantern._calls import gemm_flags
from quantern._chain import WEIGHT_ONLY
from quantern._gradients import call
from quantern._outputs import ACTIVATION_DTYPES, check_activation_dtype
from quantern.nn._merging import check_alike, check_whole_blocks, joined_bias, rows_of, split_rows
from quantern.options import Overlap
from quantern.weight_only.checks import FLOATS, check_tensor
from quantern.weight_only.layouts import Fp8Block, Layout
from quantern.weight_only.packed import PackedWeight, joined, parted, unloaded


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


class WeightOnlyLinear(torch.nn.Module):
    """A linear layer with 4-bit or 8-bit weights, for BF16 or FP16 input.

    It holds its weight packed. Its state is the tensors of `layout`, and perhaps `bias`: loading
    them repacks, and saving them unpacks.

    Args:
        dtype: That of the bias, and so of the input if there is a bias.
    """

    packed: Tensor
    order: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        check_activation_dtype("dtype is", dtype)
        self.in_features = in_features
        self.out_features = out_features
        self.layout = layout
        self._hold(unloaded(layout.format((out_features, in_features), dtype), device))
        self.register_buffer(
            "bias", torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        )

    @classmethod
    def from_checkpoint(
        cls, layout: Layout, tensors: Mapping[str, Tensor], prefix: str = ""
    ) -> WeightOnlyLinear:
        """Repack the tensors whose names start with `prefix`. A bias keeps a 16-bit dtype."""
        return cls._holding(
            layout, layout.pack(tensors, prefix), tensors.get(f"{prefix}bias"), prefix
        )

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, layout: Layout) -> WeightOnlyLinear:
        """Quantize `linear` by rounding to nearest."""
        return cls._holding(layout, layout.quantize(linear.weight), linear.bias)

    @classmethod
    def merge(cls, *layers: WeightOnlyLinear) -> WeightOnlyLinear:
        """Join layers that take the same input, such as q, k and v, along their outputs.

        The new layer has a copy of their weights, so drop them afterwards.
        """
        check_alike(cls, layers, "in_features", "layout")
        first = layers[0]
        if isinstance(first.layout, Fp8Block):
            check_whole_blocks([(0, layer.out_features) for layer in layers])
        for index, layer in enumerate(layers):
            if not _same_order(layer.order, first.order):
                raise ValueError(f"layer {index} has another g_idx than layer 0, expected the same")
        weight = joined([layer.packed_weight for layer in layers])
        return cls._holding(first.layout, weight, joined_bias(layers))

    def split(self, widths: Sequence[int]) -> list[WeightOnlyLinear]:
        """Undo `merge`. The parts have a copy of the weight."""
        spans = split_rows(self, widths)
        return [
            self._holding(self.layout, weight, rows_of(self.bias, rows))
            for rows, weight in zip(spans, parted(self.packed_weight, spans), strict=True)
        ]

    @classmethod
    def _holding(
        cls, layout: Layout, weight: PackedWeight, bias: Tensor | None, prefix: str = ""
    ) -> WeightOnlyLinear:
        layer = cls(weight.shape[1], weight.shape[0], layout, device="meta")
        layer._hold(weight)
        if bias is not None:
            bias = check_tensor(f"{prefix}bias", bias, FLOATS, weight.shape[:1])
            dtype = bias.dtype if bias.dtype in ACTIVATION_DTYPES else torch.bfloat16
            layer.bias = bias.to(weight.data.device, dtype, copy=True)
        return layer

    @property
    def packed_weight(self) -> PackedWeight:
        return PackedWeight(self.packed, self.order, self._format)

    def operands(self) -> tuple[Any, ...]:
        """The arguments of the op, between its input and its flags."""
        buffers = self._buffers  # Module.__getattr__ would add a microsecond each.
        return buffers["packed"], buffers["order"], buffers["bias"], *self._format

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = call(WEIGHT_ONLY, x, *self.operands(), gemm_flags(Overlap.NONE))
        return out

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features},"
            f" layout={self.layout}, bias={self.bias is not None}"
        )

    def _hold(self, weight: PackedWeight) -> None:
        self.register_buffer("packed", weight.data, persistent=False)
        self.register_buffer("order", weight.order, persistent=False)
        self._format = weight.format

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self.layout.export(self.packed_weight).items():
            destination[prefix + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *arguments: Any,
    ) -> None:
        names = [prefix + name for name in self.layout.names]
        tensors = {name: state_dict.pop(name) for name in names if name in state_dict}
        if tensors:
            self._load(tensors, prefix, local_metadata.get("assign_to_params_buffers", False))
        else:
            missing_keys.append(names[0])
        if self.bias is not None and f"{prefix}bias" in state_dict:
            state_dict[f"{prefix}bias"] = state_dict[f"{prefix}bias"].to(self.bias.dtype)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *arguments
        )

    def _load(self, tensors: dict[str, Tensor], prefix: str, assign: bool) -> None:
        codes = prefix + self.layout.names[0]
        if self.packed.is_meta and not assign:
            raise ValueError(f"{codes} is for a layer on the meta device, expected assign=True")
        if codes in tensors and not assign:
            tensors[codes] = tensors[codes].to(self.packed.device)  # The others follow it.
        weight = self.layout.pack(tensors, prefix)
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"{codes} is of a weight {list(weight.shape)}, expected"
                f" [{self.out_features}, {self.in_features}]"
            )
        if (
            assign
            or weight.format != self._format
            or (weight.order is None) != (self.order is None)
        ):
            return self._hold(weight)
        # In place, for the CUDA graphs that hold these addresses.
        self.packed.copy_(weight.data)
        if self.order is not None and weight.order is not None:
            self.order.copy_(weight.order)
        return None

    def __getstate__(self) -> dict[str, Any]:
        """The packed layout is private, so not even a pickle holds it."""
        state = dict(super().__getstate__())
        state["_buffers"] = {"bias": self.bias}
        state["_format"] = self.packed_weight
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_format"])

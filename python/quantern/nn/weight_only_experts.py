"""Experts with 4-bit weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantern.nn._experts import Experts, sizes_of
from quantern.nn.weight_only import WeightOnlyLinear
from quantern.weight_only.layouts import Layout
from quantern.weight_only.packed import Format, PackedWeight, unloaded

_PARTS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


class WeightOnlyExperts(Experts):
    """SwiGLU experts with 4-bit weights without act-order, for BF16 or FP16 input.

    It holds its weights packed. Its state is the tensors of `layout` under `<expert>.gate_proj.`,
    `<expert>.up_proj.` and `<expert>.down_proj.`: loading them repacks, and saving them unpacks.
    The options are as for Fp8Experts.
    """

    gate_up: Tensor
    down: Tensor

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        layout: Layout,
        *,
        shared_experts: int = 0,
        expert_map: Tensor | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(experts, hidden_size, intermediate_size, shared_experts, expert_map)
        self.layout = layout
        self._formats: dict[str, Format] = {}
        shapes = (intermediate_size, hidden_size), (hidden_size, intermediate_size)
        for name, shape in zip(_PARTS, shapes, strict=True):
            format_ = layout.format(shape, torch.bfloat16)
            if unloaded(format_, "meta").code != "int4":
                raise ValueError(f"layout is {layout}, expected one of 4 bits")
            self._allocate(name, format_, device)

    @classmethod
    def from_checkpoint(
        cls, layout: Layout, tensors: Mapping[str, Tensor], prefix: str = "", **options: Any
    ) -> WeightOnlyExperts:
        """Repack experts 0, 1, … under `prefix`, on their device. Options are the constructor's."""
        first = layout.pack(tensors, f"{prefix}0.down_proj.")
        numbers = (
            name.removeprefix(prefix).partition(".")[0]
            for name in tensors
            if name.startswith(prefix)
        )
        experts = 1 + max(int(number) for number in numbers if number.isdecimal())
        layer = cls(experts, *first.shape, layout, device="meta", **options)
        layer._load(tensors, prefix, first.data.device)
        return layer

    @classmethod
    def from_weights(
        cls, gate_up: Tensor, down: Tensor, layout: Layout, **options: Any
    ) -> WeightOnlyExperts:
        """Quantize [E, 2I, H] and [E, H, I] by rounding to nearest."""
        layer = cls(*sizes_of(gate_up, down), layout, device="meta", **options)
        for name, stacked in zip(_PARTS, (gate_up, down), strict=True):
            parts = (
                part for expert in stacked.detach() for part in expert.chunk(len(_PARTS[name]))
            )
            layer._fill(name, map(layout.quantize, parts), "", down.device)
        return layer

    @staticmethod
    def takes(experts: Sequence[Sequence[Any]]) -> bool:
        """Whether `from_layers` does."""
        layers = [layer for expert in experts for layer in expert]
        if not all(isinstance(layer, WeightOnlyLinear) for layer in layers):
            return False
        kinds = {(layer.layout, layer.packed_weight.format[3]) for layer in layers}
        is_plain = all(layer.order is None and layer.bias is None for layer in layers)
        return len(kinds) == 1 and is_plain and layers[0].packed_weight.code == "int4"

    @classmethod
    def from_layers(cls, experts: Sequence[Sequence[Any]]) -> WeightOnlyExperts:
        """Copy each expert's gate, up and down: 4-bit layers of one layout."""
        if not cls.takes(experts):
            raise ValueError(
                "experts has other layers, expected 4-bit ones without bias or act-order"
            )
        down = experts[0][2]
        layer = cls(len(experts), down.out_features, down.in_features, down.layout, device="meta")
        for name, parts in zip(_PARTS, (slice(2), slice(2, 3)), strict=True):
            weights = (linear.packed_weight for expert in experts for linear in expert[parts])
            layer._fill(name, weights, "", down.packed.device)
        return layer

    def layers_of(self, expert: int) -> list[WeightOnlyLinear]:
        """Its gate, up and down, on views of these weights."""
        return [
            WeightOnlyLinear._holding(
                self.layout, PackedWeight(data, None, self._formats[name]), None
            )
            for name in _PARTS
            for data in getattr(self, name)[expert]
        ]

    def _weights(self) -> tuple[tuple[Any, ...], list[int]]:
        buffers = self._buffers  # Module.__getattr__ would add a microsecond each.
        return (buffers["gate_up"], None, buffers["down"], None), [
            *self._formats["gate_up"],
            *self._formats["down"],
        ]

    def _prefixes(self, name: str, prefix: str) -> Iterator[str]:
        return (
            f"{prefix}{expert}.{part}." for expert in range(self.experts) for part in _PARTS[name]
        )

    def _allocate(self, name: str, format_: Format, device: torch.device | str | None) -> None:
        data = unloaded(format_, device).data.repeat(self.experts, len(_PARTS[name]), 1, 1)
        self.register_buffer(name, data, persistent=False)
        self._formats[name] = format_

    def _fill(
        self, name: str, weights: Iterable[PackedWeight], prefix: str, device: torch.device
    ) -> None:
        """In place where that can be, for the CUDA graphs that hold these addresses."""
        for index, (source, weight) in enumerate(
            zip(self._prefixes(name, prefix), weights, strict=True)
        ):
            expected = self._formats[name]
            if weight.order is not None:
                raise ValueError(f"{source[:-1]} has act-order, expected experts without it")
            if weight.shape != expected[:2]:
                raise ValueError(
                    f"{source[:-1]} is a weight {list(weight.shape)}, expected {list(expected[:2])}"
                )
            if index == 0 and (weight.format != expected or getattr(self, name).device != device):
                self._allocate(name, weight.format, device)
            elif weight.format != expected:
                raise ValueError(
                    f"{source[:-1]} has other scales or zero points than expert 0, expected the"
                    " same dtypes"
                )
            getattr(self, name).flatten(0, 1)[index].copy_(weight.data)

    def _load(self, tensors: Mapping[str, Tensor], prefix: str, device: torch.device) -> None:
        def packed(source: str) -> PackedWeight:
            names = [source + name for name in self.layout.names]
            if f"{source}bias" in tensors and tensors[f"{source}bias"].any():
                raise ValueError(f"{source}bias is given, expected none, or zeros, for experts")
            return self.layout.pack(
                {name: tensors[name].to(device) for name in names if name in tensors}, source
            )

        for name in _PARTS:
            self._fill(name, map(packed, self._prefixes(name, prefix)), prefix, device)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name in _PARTS:
            for source, data in zip(
                self._prefixes(name, prefix), getattr(self, name).flatten(0, 1), strict=True
            ):
                tensors = self.layout.export(PackedWeight(data, None, self._formats[name]))
                destination.update({source + key: tensor for key, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *arguments: Any,
    ) -> None:
        sources = [source for name in _PARTS for source in self._prefixes(name, prefix)]
        names = [source + name for source in sources for name in (*self.layout.names, "bias")]
        tensors = {name: state_dict.pop(name) for name in names if name in state_dict}
        if not tensors:
            missing_keys.append(names[0])
        elif local_metadata.get("assign_to_params_buffers", False):
            self._load(tensors, prefix, next(iter(tensors.values())).device)
        elif self.down.is_meta:
            raise ValueError(f"{names[0]} is for a layer on the meta device, expected assign=True")
        else:
            self._load(tensors, prefix, self.down.device)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *arguments
        )

    def __getstate__(self) -> dict[str, Any]:
        """The packed layout is private, so not even a pickle holds it."""
        buffers = {"expert_map": self.expert_map}
        return {**super().__getstate__(), "_buffers": buffers, "_stored": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("_stored")
        super().__setstate__(state)
        device = next(iter(stored.values())).device
        for name in _PARTS:
            self._allocate(name, self._formats[name], device)
        self._load(stored, "", device)

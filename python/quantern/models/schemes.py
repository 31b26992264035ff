"""How one linear is quantized: which layer runs it, and how its tensors are stored."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantern.nn import Fp8BlockLinear, ScaledLinear, WeightOnlyLinear
from quantern.weight_only.layouts import Layout

QuantizedLinear = Fp8BlockLinear | ScaledLinear | WeightOnlyLinear
Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Scheme(abc.ABC):
    block_scale_name: str = "weight_scale_inv"
    one_weight_scale: bool = False
    """The checkpoint has a scale for the tensor, which merged layers spread over its channels."""

    def load(self, stored: Mapping[str, Tensor]) -> QuantizedLinear:
        names = {self.block_scale_name: "weight_scale_inv"}
        required, optional = self._names()
        tensors = {names.get(name, name): tensor for name, tensor in stored.items()}
        for name in required:
            if name not in tensors:
                raise ValueError(f"{self._stored_name(name)} is missing")
        for name in tensors.keys() - {*required, *optional, "bias"}:
            raise ValueError(f"{name} is given, expected only {', '.join(required)} for {self}")
        return self._load(tensors)

    def stored(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        """A tensor of the layer's state, as the checkpoint has it."""
        if name == "weight_scale" and self.one_weight_scale:
            tensor = tensor.flatten()[:1]
        return self._stored_name(name), tensor

    def _stored_name(self, name: str) -> str:
        return self.block_scale_name if name == "weight_scale_inv" else name

    @abc.abstractmethod
    def round(self, linear: torch.nn.Linear) -> QuantizedLinear: ...

    @abc.abstractmethod
    def _names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of the tensors that it needs, and of those that it may have."""

    @abc.abstractmethod
    def _load(self, tensors: Tensors) -> QuantizedLinear: ...


@dataclass(frozen=True)
class BlockFp8(Scheme):
    power_of_two_scales: bool = False

    def round(self, linear: torch.nn.Linear) -> QuantizedLinear:
        return Fp8BlockLinear.from_linear(linear, power_of_two_scales=self.power_of_two_scales)

    def _names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("weight", "weight_scale_inv"), ()

    def _load(self, tensors: Tensors) -> QuantizedLinear:
        return Fp8BlockLinear.from_quantized(
            **tensors, power_of_two_scales=self.power_of_two_scales
        )


@dataclass(frozen=True)
class Scaled(Scheme):
    code_dtype: torch.dtype
    static: bool = False
    zero_points: bool = False

    def round(self, linear: torch.nn.Linear) -> QuantizedLinear:
        return ScaledLinear.from_linear(linear, self.code_dtype)

    def _names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        given = ("input_scale", "input_zero_point")[: self.static * (1 + self.zero_points)]
        return ("weight", "weight_scale", *given), ("weight_zero_point", "input_zero_point")

    def _load(self, tensors: Tensors) -> QuantizedLinear:
        return ScaledLinear._wrapping(
            dict(tensors),
            code_dtype=self.code_dtype,
            per_channel=not self.one_weight_scale,
            static=self.static,
            zero_points=self.zero_points,
        )


@dataclass(frozen=True)
class WeightOnly(Scheme):
    layout: Layout

    def round(self, linear: torch.nn.Linear) -> QuantizedLinear:
        return WeightOnlyLinear.from_linear(linear, self.layout)

    def _names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.layout.names[:2], self.layout.names[2:]

    def _load(self, tensors: Tensors) -> QuantizedLinear:
        return WeightOnlyLinear.from_checkpoint(self.layout, tensors)

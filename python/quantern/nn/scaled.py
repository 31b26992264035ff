"""The linear layer for FP8 and INT8 weights and activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantern._calls import gemm_flags
from quantern._chain import SCALED_LINEAR
from quantern._gradients import call
from quantern.nn._merging import check_alike, joined_bias, rows_of, split_rows
from quantern.nn._stored import StoredLinear
from quantern.options import Overlap
from quantern.rows import quantize_channels
from quantern.scaled import weight_sums

_FP8 = torch.float8_e4m3fn
_OPERANDS = ("input_scale", "input_zero_point", "weight", "weight_scale", "weight_sums", "bias")


class ScaledLinear(StoredLinear):
    """A linear layer that quantizes its BF16 or FP16 input to the FP8 or INT8 of its weight.

    Its state is `weight`, `weight_scale` and perhaps `bias`; if it is static, `input_scale`; and if
    that has zero points, `input_zero_point`.

    Args:
        dtype: That of the bias, and so of the input if there is a bias.
        per_channel: `weight_scale` is [out_features, 1] rather than [1].
        static: The input has a given scale, rather than one found for each token.
        zero_points: The input's INT8 codes are asymmetric.
    """

    weight_scale: Tensor
    weight_sums: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        code_dtype: torch.dtype = _FP8,
        per_channel: bool = True,
        static: bool = False,
        zero_points: bool = False,
    ) -> None:
        if code_dtype not in (_FP8, torch.int8):
            raise ValueError(f"code_dtype is {code_dtype}, expected {_FP8} or torch.int8")
        if zero_points and code_dtype == _FP8:
            raise ValueError(f"code_dtype is {code_dtype}, expected torch.int8 with zero_points")
        shapes = {"weight_scale": (out_features, 1) if per_channel else (1,)}
        shapes |= {"input_scale": (1,)} if static else {}
        super().__init__(in_features, out_features, bias, device, dtype, code_dtype, shapes)
        self.code_dtype = code_dtype
        self.static = static
        self.zero_points = zero_points

        def integers(count: int, wanted: bool) -> Tensor | None:
            return torch.zeros(count, dtype=torch.int32, device=device) if wanted else None

        if not static:
            self.register_buffer("input_scale", None)
        self.register_buffer("input_zero_point", integers(1, static and zero_points))
        self.register_buffer("weight_sums", integers(out_features, zero_points), persistent=False)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        input_zero_point: Tensor | None = None,
        zero_points: bool = False,
    ) -> ScaledLinear:
        """Wrap a checkpoint's tensors without copying the weight."""
        if weight.dtype not in (_FP8, torch.int8):
            raise ValueError(f"weight has dtype {weight.dtype}, expected {_FP8} or torch.int8")
        if input_zero_point is not None and input_scale is None:
            raise ValueError("input_zero_point is given, expected input_scale too")
        return cls._wrapping(
            {"weight": weight, "weight_scale": weight_scale, "bias": bias}
            | {"input_scale": input_scale, "input_zero_point": input_zero_point},
            code_dtype=weight.dtype,
            per_channel=torch.as_tensor(weight_scale).numel() != 1,
            static=input_scale is not None,
            zero_points=zero_points or input_zero_point is not None,
        )

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, code_dtype: torch.dtype = _FP8, **options: Any
    ) -> ScaledLinear:
        """Quantize each channel by rounding to nearest. Options are those of `from_quantized`."""
        bias = None if linear.bias is None else linear.bias.clone()
        return cls.from_quantized(*quantize_channels(linear.weight, code_dtype), bias, **options)

    @classmethod
    def merge(cls, *layers: ScaledLinear) -> ScaledLinear:
        """Join layers that take the same input, such as q, k and v, along their outputs.

        Their weights move into the new layer, and they go on working on views of it.
        """
        check_alike(
            cls, layers, "in_features", "code_dtype", "static", "zero_points", *_OPERANDS[:2]
        )
        first = layers[0]
        merged = cls.from_quantized(
            torch.cat([layer._codes for layer in layers]),
            torch.cat([layer.weight_scale.expand(layer.out_features, 1) for layer in layers]),
            joined_bias(layers),
            input_scale=first.input_scale,
            input_zero_point=first.input_zero_point,
            zero_points=first.zero_points,
        )
        weights = merged.weight.split([layer.out_features for layer in layers])
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight = weight
        return merged

    def split(self, widths: Sequence[int]) -> list[ScaledLinear]:
        """Undo `merge`. The parts work on views of this layer's weight."""
        return [
            self.from_quantized(
                self._codes[rows],
                self.weight_scale.expand(self.out_features, 1)[rows].clone(),
                rows_of(self.bias, rows),
                zero_points=self.zero_points,
                **{name: getattr(self, name).clone() for name in self._given_names()},
            )
            for rows in split_rows(self, widths)
        ]

    def _given_names(self) -> tuple[str, ...]:
        return _OPERANDS[: self.static * (1 + self.zero_points)]

    def operands(self) -> list[Any]:
        """The op's arguments between `x` and its flags."""
        buffers = self._buffers  # Module.__getattr__ would add a microsecond each.
        return [buffers[name] for name in _OPERANDS]

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = call(SCALED_LINEAR, x, *self.operands(), gemm_flags(Overlap.NONE))
        return out

    def extra_repr(self) -> str:
        options = f"static={self.static}, zero_points={self.zero_points}"
        return f"{super().extra_repr()}, code_dtype={self.code_dtype}, {options}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Take scales with or without their dimensions of 1, and refuse what would be ignored."""
        for name in ("weight_scale", "input_scale", "input_zero_point", "weight_zero_point"):
            given, held = state_dict.get(prefix + name), self._buffers.get(name)
            if given is None:
                continue
            if held is not None:
                if given.squeeze().shape == held.squeeze().shape:
                    state_dict[prefix + name] = given.reshape(held.shape)
            elif name == "input_scale" or given.float().any():
                expected = "none" if name == "input_scale" else "none, or zeros,"
                raise ValueError(f"{prefix}{name} is given, expected {expected} for {self}")
            else:
                del state_dict[prefix + name]
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self.weight_sums is not None:
            sums = weight_sums(self._codes)
            # A CUDA graph needs the address to stay.
            in_place = sums.device == self.weight_sums.device
            self.weight_sums = self.weight_sums.copy_(sums) if in_place else sums

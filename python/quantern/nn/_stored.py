"""The base of the layers that hold a checkpoint's 8-bit codes as they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from quantern._outputs import check_activation_dtype

if TYPE_CHECKING:
    from typing_extensions import Self

K_STEP = 16


def converted_as_bits(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Move codes and scales as integers, which `model.half()` and its kin leave alone."""
    return convert(tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)).view(
        tensor.dtype
    )


class StoredLinear(torch.nn.Module):
    """Holds `weight` and perhaps `bias`. Subclasses add FP32 scales, and INT32 values."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype,
        code_dtype: torch.dtype,
        scale_shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        super().__init__()
        if in_features <= 0 or in_features % K_STEP:
            raise ValueError(f"in_features is {in_features}, expected a positive multiple of 16")
        check_activation_dtype("dtype is", dtype)
        self.in_features = in_features
        self.out_features = out_features
        codes = torch.empty(out_features, in_features, dtype=code_dtype, device=device)
        self.register_buffer("weight", codes)
        for name, shape in scale_shapes.items():
            # NaN, so that a layer whose scales were never loaded cannot give plausible numbers.
            scales = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
            self.register_buffer(name, scales)
        zeros = torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        self.register_buffer("bias", zeros)

    @classmethod
    def _wrapping(cls, tensors: dict[str, Tensor | None], **options: Any) -> Self:
        for name, tensor in tensors.items():
            if tensor is not None and not torch.is_tensor(tensor):
                raise ValueError(f"{name} is {tensor!r}, expected a tensor")
        state = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
        weight = state["weight"]
        if weight.dim() != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, expected 2 dimensions")
        if "bias" in state and state["bias"].dtype == torch.float16:
            options.setdefault("dtype", torch.float16)
        layer = cls(weight.shape[1], weight.shape[0], "bias" in state, device="meta", **options)
        layer.load_state_dict(state, assign=True)
        return layer

    @property
    def _codes(self) -> Tensor:
        """`weight`, unless a subclass gives that name to the values."""
        return cast(Tensor, self._buffers["weight"])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features},"
            f" bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            is_bias = tensor is self.bias
            return fn(tensor) if is_bias else converted_as_bits(fn, tensor)

        super()._apply(convert, recurse)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Refuse a weight that loading would cast silently, and widen what is stored narrower."""
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.dtype != self._codes.dtype:
            raise ValueError(
                f"{prefix}weight has dtype {weight.dtype}, expected {self._codes.dtype};"
                f" {type(self).__name__}.from_linear quantizes a layer"
            )
        for name, held in self._buffers.items():
            if held is None or name == "weight" or name in self._non_persistent_buffers_set:
                continue
            if (given := state_dict.get(prefix + name)) is None:
                if weight is not None and name != "bias":
                    raise ValueError(f"{prefix}weight comes without its {prefix}{name}")
            elif name != "bias" and given.is_floating_point() != held.is_floating_point():
                kind = "a float" if held.is_floating_point() else "an integer"
                raise ValueError(f"{prefix}{name} has dtype {given.dtype}, expected {kind} type")
            else:
                state_dict[prefix + name] = given.to(held.dtype)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

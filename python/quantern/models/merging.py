"""Merges the projections that read one input, under modules that go on calling each by its name."""

from typing import Any

import torch
from torch import Tensor

from quantern.models.hooks import has_hooks
from quantern.models.names import join
from quantern.models.schemes import QuantizedLinear
from quantern.models.values import GivesValues

GROUPS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "q_kv_a_proj": ("q_proj", "kv_a_proj_with_mqa"),
    "query_key_value": ("query", "key", "value"),
}


class MergedLinear(torch.nn.Module):
    """Its state has the names of its parts, as their parent's did before."""

    def __init__(self, name: str, layer: QuantizedLinear, widths: list[int]) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.widths = widths
        # The last input and its output, kept only while the parent runs. Another thread may replace
        # or drop them at any time, which costs a product and changes no result.
        self.recent: tuple[Tensor, ...] | None = None

    def forward(self, x: Tensor) -> Tensor:
        recent = self.recent
        if recent and recent[0] is x:
            return recent[1]
        out: Tensor = self.layer(x)
        if recent is not None:
            self.recent = x, out
        return out

    def enter(self, *_: Any) -> None:
        self.recent = ()

    def leave(self, *_: Any) -> None:
        self.recent = None

    def _parts(self) -> torch.nn.ModuleDict:
        parts = self.layer.split(self.widths)
        return torch.nn.ModuleDict(dict(zip(GROUPS[self.name], parts, strict=True)))

    def state_dict(self, *, destination: Any = None, prefix: str = "", **options: Any) -> Any:
        prefix = prefix.removesuffix(f"{self.name}.")
        return self._parts().state_dict(destination=destination, prefix=prefix, **options)

    def gather(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Before the parent loads, replaces the parts' tensors by the merged layer's."""
        *_, missing, unexpected, _errors = arguments
        own = tuple(f"{prefix}{name}." for name in GROUPS[self.name])
        given = {
            key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(own)
        }
        parts = self._parts()
        report = parts.load_state_dict(given, strict=False)
        missing += [prefix + key for key in report.missing_keys]
        unexpected += [prefix + key for key in report.unexpected_keys]
        merged = type(self.layer).merge(*parts.values())  # type: ignore[arg-type]
        state.update(merged.state_dict(prefix=f"{prefix}{self.name}.layer."))


class Projection(torch.nn.Module):
    """Some of a merged layer's outputs."""

    merged: MergedLinear

    def __init__(self, merged: MergedLinear, index: int) -> None:
        super().__init__()
        vars(self)["merged"] = merged  # It is the parent's child, and not also this module's.
        self.first = sum(merged.widths[:index])
        self.in_features = merged.layer.in_features
        self.out_features = merged.widths[index]

    def forward(self, x: Tensor) -> Tensor:
        part: Tensor = self.merged(x)[..., self.first : self.first + self.out_features]
        # Attention may view its parts in any way. The pass has gate and up read in place.
        return part if self.merged.name == "gate_up_proj" else part.contiguous()

    def extra_repr(self) -> str:
        return f"{self.merged.name}[{self.first}:{self.first + self.out_features}]"


def stray_merges(model: Any) -> dict[str, MergedLinear]:
    """By the name that each would have: those whose projections a new parent took over alone."""
    held, strays = set(model.modules()), {}
    for name, module in model.named_modules():
        if isinstance(module, Projection) and module.merged not in held:
            strays[join(name.rpartition(".")[0], module.merged.name)] = module.merged
    return strays


def merge_projections(parent: Any) -> None:
    """Leaves apart those that differ in their scheme, input scales, column order or transforms."""
    for name, members in GROUPS.items():
        layers: list[Any] = [parent._modules.get(member) for member in members]
        if hasattr(parent, name) or not all(isinstance(layer, QuantizedLinear) for layer in layers):
            continue
        if any(map(has_hooks, layers)) or len({layer.bias is None for layer in layers}) > 1:
            continue
        if any(isinstance(layer, GivesValues) for layer in layers):
            continue
        try:
            layer = type(layers[0]).merge(*layers)
        except ValueError:
            continue
        merged = MergedLinear(name, layer, [part.out_features for part in layers])
        parent.add_module(name, merged)
        for index, member in enumerate(members):
            parent.add_module(member, Projection(merged, index))
        parent.register_forward_pre_hook(merged.enter)
        parent.register_forward_hook(merged.leave, always_call=True)
        parent._register_load_state_dict_pre_hook(merged.gather)

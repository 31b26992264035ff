"""compressed-tensors' online transforms: a matrix that multiplies a linear's input or output."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantern.models.checkpoint import Checkpoint
from quantern.models.names import join, target_rank
from quantern.models.recipe import Config, field
from quantern.rows import hadamard

_ON_LINEARS = ("input", "output")
_IN_ATTENTION = ("q_attn", "k_cache")
_IN_WEIGHTS = ("weight_input", "weight_output")
_LARGEST_HADAMARD = 32768


class Transform(torch.nn.Module):
    """Multiplies each block of `size` columns by `matrix`, or without one by Sylvester's."""

    matrix: Tensor | None

    def __init__(self, size: int, matrix: Tensor | None) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, x: Tensor) -> Any:
        if self.matrix is None:
            return hadamard(x, self.size)
        blocks = x.unflatten(-1, (-1, self.size)).to(self.matrix.dtype)
        return (blocks @ self.matrix).flatten(-2).to(x.dtype)

    def before(self, _: torch.nn.Module, arguments: tuple[Tensor]) -> Any:
        return self(*arguments)

    def after(self, _: torch.nn.Module, __: tuple[Tensor], out: Tensor) -> Any:
        return self(out)


class _Rule(NamedTuple):
    group: str
    kind: str
    size: int | None
    permuted: bool
    location: str
    inverse: bool
    targets: Sequence[str]
    ignore: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.group}_{self.location}"

    def takes(self, names: Sequence[str], kind: str = "Linear") -> bool:
        return target_rank(self.targets, names, kind) > 0 == target_rank(self.ignore, names, kind)


def _listed(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def _read_rules(config: Config) -> Iterator[_Rule]:
    for name, group in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        kind = field(group, "type", "hadamard", "random-hadamard", "random-matrix")
        rules = [
            _Rule(
                name,
                kind,
                group.get("head_dim"),
                bool(group.get("randomize")) and kind != "random-matrix",
                field(rule, "location", *_ON_LINEARS, *_IN_ATTENTION, *_IN_WEIGHTS),
                bool(rule.get("inverse")),
                _listed(rule.get("targets")),
                _listed(rule.get("ignore")),
            )
            for rule in group.get("apply") or ()
        ]
        # One rotation of both queries and keys changes no score, and our cache is not quantized.
        queries, keys = (
            [rule._replace(location="") for rule in rules if rule.location == location]
            for location in _IN_ATTENTION
        )
        if queries != keys or (queries and kind == "random-matrix"):
            raise ValueError(
                f"transform {name} has q_attn or k_cache, expected one Hadamard matrix for both"
            )
        yield from (rule for rule in rules if rule.location not in _IN_WEIGHTS)


class Transforms:
    def __init__(self, config: Config) -> None:
        rules = list(_read_rules(config))
        self.module_names = {rule.name for rule in rules}
        self._rules = [rule for rule in rules if rule.location in _ON_LINEARS]
        self._built: dict[tuple[Any, ...], Transform] = {}

    def take(self, names: Sequence[str], kind: str = "Linear") -> bool:
        return any(rule.takes(names, kind) for rule in self._rules)

    def attach(
        self,
        layer: Any,
        names: Sequence[str],
        checkpoint: Checkpoint,
        linears: Mapping[str, tuple[int, int]],
        device: torch.device,
    ) -> None:
        """`names` end with the layer's in the model. `linears` has the shapes of all of them."""
        for rule in self._rules:
            if not rule.takes(names):
                continue
            size = _size(rule, linears[names[-1]])
            source = names[-1]
            if not checkpoint.keys_of(join(source, rule.name)):
                source = ""
            key = (rule.group, rule.inverse, size, source)
            if key not in self._built:
                stored = self._stored(rule, size, source, checkpoint, linears)
                self._built[key] = Transform(size, _matrix(rule, size, stored)).to(device)
            transform = self._built[key]
            layer.add_module(rule.name, transform)
            if rule.location == "input":
                layer.register_forward_pre_hook(transform.before, prepend=True)
            else:
                layer.register_forward_hook(transform.after)

    def _stored(
        self,
        rule: _Rule,
        size: int,
        source: str,
        checkpoint: Checkpoint,
        linears: Mapping[str, tuple[int, int]],
    ) -> Mapping[str, Tensor]:
        """A group's equal matrices are stored once, under the first linear that has one."""
        if source:
            return checkpoint.read(join(source, rule.name))
        for name, shape in linears.items():
            for other in self._rules:
                alike = other.group == rule.group and (
                    rule.kind != "random-matrix" or other.inverse == rule.inverse
                )
                if (
                    alike
                    and checkpoint.keys_of(join(name, other.name))
                    and other.takes([checkpoint.stored_name(name), name])
                    and _size(other, shape) == size
                ):
                    return checkpoint.read(join(name, other.name))
        return {}


def _size(rule: _Rule, shape: tuple[int, int]) -> int:
    width = shape[rule.location == "input"]
    if width % (rule.size or width):
        raise ValueError(f"{rule.name} has head_dim {rule.size}, expected a divisor of {width}")
    return rule.size or width


def _matrix(rule: _Rule, size: int, stored: Mapping[str, Tensor]) -> Tensor | None:
    """None for Sylvester's, which has a kernel."""
    has_kernel = size.bit_count() == 1 and 1 < size <= _LARGEST_HADAMARD
    if rule.kind == "hadamard" and not rule.permuted and has_kernel:
        return None
    for name, shape in {
        "weight": (size, size),
        **({"perm": (size,)} if rule.permuted else {}),
    }.items():
        if name not in stored or stored[name].shape != shape:
            raise ValueError(f"{rule.name}.{name} is missing, expected one of shape {list(shape)}")
    matrix = stored["weight"].float()
    if rule.kind == "random-matrix":
        return matrix
    if rule.permuted:
        matrix = matrix[stored["perm"]][:, stored["perm"]]
    return (matrix.T if rule.inverse else matrix) / math.sqrt(size)

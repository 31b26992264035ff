"""A checkpoint's tensors, by the modules of the model. Each is read when it is asked for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quantern.models.experts import PARTS, unstacked
from quantern.models.names import join
from quantern.models.schemes import Tensors

_WIDE_FLOATS = ("BF16", "F16", "F32", "F64")
_WEIGHTS = ("weight", "gate_up_proj", "down_proj")
_QUANTIZED = re.compile(r"q(weight|zeros)|(weight|input|\w+_proj)_(\w*scale|packed|blocks|zero)\w*")


class _Entry(NamedTuple):
    file: Any
    key: str


def _conversions(model: Any, kind: type) -> list[Any]:
    return [found for found in get_model_conversion_mapping(model) if isinstance(found, kind)]


def rearranges_on_saving(model: Any, linears: Iterable[str]) -> bool:
    """Whether this architecture's checkpoints have one of these joined with others, or permuted."""
    undoing = [converter.reverse_transform() for converter in _conversions(model, WeightConverter)]
    return any(rename_source_key(f"{name}.weight", [], undoing)[1] for name in linears)


def stored_parts(model: Any) -> dict[str, str]:
    """What this architecture's checkpoints call an expert's linears, such as w1, w3 and w2."""
    for conversion in get_model_conversion_mapping(model):
        sources = [source.split(".") for source in conversion.source_patterns]
        if conversion.target_patterns[0].endswith("gate_up_proj") and sources[0][-2:-1] == ["w1"]:
            return dict(zip(PARTS, ("w1", "w3", "w2"), strict=True))
    return {}


class Checkpoint:
    def __init__(self, paths: Sequence[str], model: Any) -> None:
        renamings = _conversions(model, WeightRenaming)
        converters = _conversions(model, WeightConverter)
        parts = {stored: own for own, stored in stored_parts(model).items()}
        self._modules: dict[str, dict[str, _Entry]] = defaultdict(dict)
        # Those that transformers would split, stack or permute, and the first module they fill.
        self.rearranged: dict[str, str] = {}
        for file in map(_open, paths):
            for key in file.keys():  # noqa: SIM118
                renamed = rename_source_key(key, renamings, [])[0]
                module, _, name = _under_base_model(renamed, model).rpartition(".")
                parent, _, own = module.rpartition(".")
                if ".experts." in module:
                    module = join(parent, parts.get(own, own))
                self._modules[module][name] = _Entry(file, key)
                target, pattern = rename_source_key(renamed, [], converters)
                if pattern:
                    self.rearranged[module] = _under_base_model(target, model).rpartition(".")[0]

    def modules(self) -> Iterator[str]:
        return iter(self._modules)

    def keys_of(self, module: str) -> dict[str, str]:
        return {name: entry.key for name, entry in self._modules.get(module, {}).items()}

    def stored_name(self, module: str) -> str:
        return next(iter(self.keys_of(module).values()), f"{module}.").rpartition(".")[0]

    def quantized_key(self, module: str) -> str | None:
        """One that shows the module to be quantized, if it is."""
        for name, (file, key) in self._modules.get(module, {}).items():
            is_narrow = name in _WEIGHTS and file.get_slice(key).get_dtype() not in _WIDE_FLOATS
            if is_narrow or _QUANTIZED.fullmatch(name):
                return key
        return None

    def read(self, module: str, device: torch.device | str = "cpu") -> Tensors:
        entries = self._modules.get(module, {})
        return {name: file.get_tensor(key).to(device) for name, (file, key) in entries.items()}

    def read_stacked(self, module: str, hidden: int, device: torch.device) -> dict[str, Tensors]:
        """Each linear's tensors, if experts are stored in stacks, which may be transposed."""
        stacks = self.read(module, device)
        gate_up, down = stacks.get("gate_up_proj"), stacks.get("down_proj")
        if gate_up is not None and down is not None:
            intermediate = down[0].numel() // hidden
            if gate_up.shape[1:] != (2 * intermediate, hidden) or down.shape[1] != hidden:
                stacks = {name: stack.mT for name, stack in stacks.items()}
        linears: dict[str, Tensors] = defaultdict(dict)
        for linear, name, tensor in unstacked(stacks):
            linears[linear][name] = tensor.contiguous()
        return linears


def _open(path: str) -> Any:
    if Path(path).suffix != ".safetensors":
        raise ValueError(f"the weights are in {path}, expected a .safetensors file")
    try:
        # Mapped pages would count as memory, and change if the file does.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _under_base_model(key: str, model: Any) -> str:
    """A checkpoint of a base model loads into one with a head, and the other way round."""
    base, (first, _, rest) = model.base_model_prefix, key.partition(".")
    if first in model._modules:
        return key
    if first == base:
        return rest
    return join(base, key) if base in model._modules else key

"""Writes a model as a standard checkpoint."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quantern.models.checkpoint import rearranges_on_saving, stored_parts
from quantern.models.experts import unstacked
from quantern.models.merging import stray_merges
from quantern.models.names import join
from quantern.models.schemes import Scheme, Tensors
from quantern.nn import Fp8Experts


class _OnHost(dict[str, Tensor]):
    """Packed layers unpack for a state dict. This moves each result off the GPU at once."""

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        super().__setitem__(name, tensor if name in self.staying else tensor.cpu())

    def update(self, tensors: Any) -> None:  # type: ignore[override]
        for name, tensor in tensors.items():
            self[name] = tensor

    staying: frozenset[str] = frozenset()


def stored_state(model: Any, schemes: Mapping[str, Scheme]) -> Tensors:
    state = _OnHost()
    # transformers finds tied weights by their memory.
    state.staying = frozenset(name for name, _ in model.named_parameters(remove_duplicate=False))
    model.state_dict(destination=state)
    for name, merged in stray_merges(model).items():
        merged.state_dict(destination=state, prefix=f"{name}.")
    parts, stored = stored_parts(model), {}
    for module, name, tensor in _by_linear(model, dict(state)):
        if module in schemes:
            name, tensor = schemes[module].stored(name, tensor)
        parent, _, own = module.rpartition(".")
        if ".experts." in module:
            module = join(parent, parts.get(own, own))
        stored[join(module, name)] = tensor
    return stored


def _by_linear(model: Any, state: Tensors) -> Iterator[tuple[str, str, Tensor]]:
    stacked = {name for name, module in model.named_modules() if isinstance(module, Fp8Experts)}
    for key in list(state):
        module, _, name = key.rpartition(".")
        if module not in stacked:
            yield module, name, state.pop(key)
            continue
        for linear, own, tensor in unstacked({name: state.pop(key)}):
            yield join(module, linear), own, tensor.clone()


class WholeSave:
    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *more: Any, **options: Any
    ) -> None:
        """As transformers', but a folder's files change only once all the new ones are written."""
        if rearranges_on_saving(self, self.hf_quantizer.schemes):  # Which would garble codes.
            options["save_original_format"] = False
        folder = Path(save_directory).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
        new, old = work / "new" / folder.name, work / "old"  # An upload takes the folder's name.
        old.mkdir()
        try:
            super().save_pretrained(new, *more, **options)  # type: ignore[misc]
            _swap(folder, new, old, options.get("variant"))
            shutil.rmtree(old)
        finally:
            if not any(old.glob("*")):  # Else it has the only copy of something.
                shutil.rmtree(work)


def _swap(folder: Path, new: Path, old: Path, variant: str | None) -> None:
    """Stale weights go too: a single file would hide new shards."""
    written = {path.name for path in new.iterdir()}
    if not written:  # As on all ranks but the first.
        return
    tag = re.escape(f".{variant}") if variant else ""
    weights = re.compile(
        rf"model({tag}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{tag}\.json)"
    )
    replaced = [p.name for p in folder.iterdir() if p.name in written or weights.fullmatch(p.name)]
    moves = [(folder / name, old / name) for name in replaced]
    moves += [(new / name, folder / name) for name in written]
    for name in written:
        with (new / name).open("rb") as file:
            os.fsync(file.fileno())
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise

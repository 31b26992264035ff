"""Checks that C++ files include only what lies below them, in the order of docs/design.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. Folders on one line do not use each other.
LAYERS = [
    ["ops"],
    ["portable"],
    ["attention", "mla", "moe"],
    ["gemm", "rowwise"],
    ["device"],
    ["runtime"],
    ["numerics"],
    ["ptx"],
    ["quantern"],
]
DEPTHS = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}


def layer_of(name: str) -> str:
    """The kernels in `device/X` belong to X."""
    parts = name.split("/")
    return parts[1] if parts[0] == "device" and len(parts) > 2 else parts[0]


def fault(name: str, included: str) -> str | None:
    """Both names are as `#include` spells them."""
    if re.match(r"(torch|ATen|c10)/", included):
        return "the core uses no torch"
    own, other = layer_of(name), layer_of(included)
    if own == "quantern" and included.startswith(("cuda", "cute/", "cutlass/")):
        return "public headers need no CUDA toolkit"
    if other not in DEPTHS:
        return None
    if other != own and DEPTHS[other] <= DEPTHS[own]:
        return f"{other} does not lie below {own}"
    if included.startswith("device/") and not name.endswith((".cu", ".cuh")):
        return "host code uses no device code"
    return None


def includes(folder: str) -> Iterator[tuple[str, str]]:
    for path in sorted((ROOT / folder).rglob("*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            for included in re.findall(r'^#include [<"](.+)[>"]', path.read_text(), re.MULTILINE):
                yield path.relative_to(ROOT / folder).as_posix(), included


def faults() -> Iterator[str]:
    for folder in ("include", "src"):
        for name, included in includes(folder):
            if reason := fault(name, included):
                yield f"{folder}/{name} includes {included}, but {reason}"
    for name, included in includes("bindings"):
        if layer_of(included) in DEPTHS.keys() - {"quantern"}:
            yield f"bindings/{name} includes {included}, but bindings use only the public headers"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)

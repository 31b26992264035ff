"""What to time, and the peer times recorded for it."""

from __future__ import annotations

import csv
import functools
import re
from dataclasses import dataclass
from importlib import resources

# The token counts of each family's standard cases.
FAMILIES = {"block_linear": (1, 16, 64), "block_gemm": (1, 16, 64, 256, 4096)}

# (N, K) of layers in Qwen3-8B, Qwen3-30B-A3B and, split 8 ways, DeepSeek-V3.
LAYERS = (
    (6144, 4096),
    (4096, 4096),
    (24576, 4096),
    (4096, 12288),
    (5120, 2048),
    (2048, 4096),
    (2112, 7168),
    (3072, 1536),
    (7168, 2048),
    (576, 7168),
)


@dataclass(frozen=True)
class Shape:
    tokens: int
    channels: int
    features: int

    @classmethod
    def parse(cls, text: str) -> Shape:
        match = re.fullmatch(r"([0-9]+)x([0-9]+)x([0-9]+)", text.strip().lower())
        shape = cls(*map(int, match.groups())) if match else None
        if shape is None or 0 in (shape.tokens, shape.channels, shape.features):
            raise ValueError(f"shape is {text!r}, expected positive MxNxK, such as 16x4096x4096")
        if shape.features % 16:
            raise ValueError(f"shape is {text!r}, expected K to be a multiple of 16")
        return shape

    def __str__(self) -> str:
        return f"{self.tokens}x{self.channels}x{self.features}"


@dataclass(frozen=True)
class Case:
    family: str
    shape: Shape

    def recorded_peer(self) -> tuple[float, str] | None:
        """The microseconds and name of the fastest peer on an H100, if this case was recorded."""
        rows = [row for row in _recorded() if (row["family"], row["case"]) == self.key]
        return min(((float(row["us"]), row["peer"]) for row in rows), default=None)

    @property
    def key(self) -> tuple[str, str]:
        return self.family, str(self.shape)


def standard_shapes(family: str) -> list[Shape]:
    return [Shape(tokens, *layer) for tokens in FAMILIES[family] for layer in LAYERS]


@functools.cache
def _recorded() -> list[dict[str, str]]:
    table = resources.files("quantern.bench") / "peers-h100.csv"
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines()))

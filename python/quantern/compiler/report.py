"""What the pass did, and what it left."""

import re
from dataclasses import dataclass, field

from torch.fx import Node


@dataclass
class Report:
    fused: list[str] = field(default_factory=list)
    chained: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sections = {"Fused": self.fused, "Chained": self.chained, "Not fused": self.missed}
        return "\n".join(
            "\n  ".join([f"{title}: {len(lines)}", *lines]) for title, lines in sections.items()
        )


def place_of(node: Node) -> str:
    """The innermost module that a node comes from, or else its name in the graph."""
    modules = node.meta.get("nn_module_stack")
    if not modules:
        return node.name
    path, _ = list(modules.values())[-1]
    return re.sub(r"^[GL](\[.*?\])+\.", "", path)  # Dynamo's name for the model itself.

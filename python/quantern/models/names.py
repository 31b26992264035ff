"""The ways in which configs and users name modules."""

import re
from collections.abc import Iterable

_FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


def matches(pattern: str, name: str) -> bool:
    """Whether a regular expression matches the start of `name`."""
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from error


def target_rank(targets: Iterable[str], names: Iterable[str], kind: str = "Linear") -> int:
    """How compressed-tensors' targets name a module: 3 by name, 2 by pattern, 1 by class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * any(matches(target.removeprefix("re:"), name) for name in names)
        return 3 if target in names else int(target == kind)

    return max(map(rank, targets), default=0)


def is_skipped(entry: str, name: str) -> bool:
    """An entry is a `re:` pattern, or whole dotted segments of the name, plain or fused."""
    if entry.startswith("re:"):
        return matches(entry.removeprefix("re:"), name)
    parent, _, own = name.rpartition(".")
    spellings = (name, f"{parent}.{_FUSED_NAMES.get(own, own)}")
    return any(f".{entry.strip('.')}." in f".{spelling}." for spelling in spellings)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))

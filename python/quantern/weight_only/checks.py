"""Checks of a weight's tensors. Each refusal names the tensor as its checkpoint does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantern._outputs import BLOCK, WHOLE, ceil_div

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def check_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"bits is {bits!r}, expected 4 or 8")


def checked_group_size(group_size: int, width: int) -> int:
    """WHOLE for any group that covers a channel."""
    if isinstance(group_size, int) and (group_size == WHOLE or group_size >= width):
        return WHOLE
    if group_size not in (32, 64) and (
        not isinstance(group_size, int) or group_size <= 0 or group_size % BLOCK
    ):
        raise ValueError(
            f"group_size is {group_size!r}, expected 32, 64, a multiple of 128, or -1 for whole"
            " channels"
        )
    return group_size


def group_count(group_size: int, width: int) -> int:
    size = checked_group_size(group_size, width)
    return 1 if size == WHOLE else ceil_div(width, size)


def check_tensor(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
    reason: str = "",
) -> Tensor:
    """Without a `shape`, any matrix will do. `reason` says where the shape comes from."""
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}"
        )
    if tensor.dim() != 2 if shape is None else tensor.shape != tuple(shape):
        expected = "2 dimensions" if shape is None else f"{list(shape)} {reason}".strip()
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected}")
    return tensor.detach()


def column_order(name: str, g_idx: Tensor | None, group_size: int, width: int) -> Tensor | None:
    """The columns group by group, or None if they are in that order already."""
    if g_idx is None:
        return None
    check_tensor(name, g_idx, (torch.int32, torch.int64), [width], "for the weight's columns")
    if g_idx.is_meta:
        return None
    groups = group_count(group_size, width)
    in_order = torch.arange(width, device=g_idx.device) // (width if groups == 1 else group_size)
    if torch.equal(g_idx.long(), in_order):
        return None
    lowest, highest = map(int, g_idx.aminmax())
    if lowest < 0 or highest >= groups:
        value = lowest if lowest < 0 else highest
        raise ValueError(f"{name} holds {value}, expected groups 0 to {groups - 1}")
    counts, expected = g_idx.bincount(minlength=groups), in_order.bincount()
    if not torch.equal(counts, expected):
        group = int((counts != expected).nonzero()[0])
        raise ValueError(
            f"{name} gives group {group} {int(counts[group])} columns,"
            f" expected {int(expected[group])} for a group_size of {group_size}"
        )
    return g_idx.argsort(stable=True).int()

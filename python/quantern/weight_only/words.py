"""Codes in int32 words, as checkpoints store them."""

import enum

import torch
import torch.nn.functional as F
from torch import Tensor

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Packing(enum.IntEnum):
    """How a tensor holds codes [channels, columns]. It mirrors include/quantern/weight_only.h."""

    BYTES = 0
    ALONG_COLUMNS = 1
    ALONG_CHANNELS = 2
    AWQ = 3


def to_words(codes: Tensor, bits: int, packing: Packing) -> Tensor:
    """Pack uint8 `codes` [channels, columns]. The result has its channels first too."""
    rows = codes if packing == Packing.ALONG_COLUMNS else codes.T
    rows = F.pad(rows, (0, -rows.shape[1] % (32 // bits)))
    if packing == Packing.AWQ:
        rows = rows.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    if bits == 4:
        rows = rows[:, ::2] | rows[:, 1::2] << 4
    words = rows.flatten().view(torch.int32).view(rows.shape[0], rows.shape[1] // 4)
    return words if packing == Packing.ALONG_COLUMNS else words.T

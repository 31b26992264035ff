"""Batches for MLA, whose every unused byte is poisoned, and attention in float64."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import quantern
import reference
from tensors import Guarded

SCALE = 192**-0.5
_WILD_PAGES = torch.tensor([-1, 2**31 - 1, -(2**31), 10**6], dtype=torch.int32)


@dataclass(frozen=True)
class Batch:
    q: Tensor  # [B, S, H, 576]
    cache: Tensor
    table: Tensor
    lengths: Tensor
    cache_scale: Tensor | None = None
    causal: bool = True

    def run(self, **options):
        tensors = (options.pop("q", self.q), self.cache, self.table, self.lengths)
        return quantern.mla_decode(
            *tensors, SCALE, cache_scale=self.cache_scale, causal=self.causal, **options
        )

    def subset(self, index):
        return replace(self, q=self.q[index], table=self.table[index], lengths=self.lengths[index])

    def entries(self, sequence):
        tokens = torch.arange(int(self.lengths[sequence]), device=self.q.device)
        page_size = self.cache.shape[1]
        values = self.cache[self.table[sequence, tokens // page_size].long(), tokens % page_size]
        return values.double() * (1 if self.cache_scale is None else self.cache_scale.double())

    def expected(self, sequence):
        """The output, the LSE, and the output of the latents' magnitudes."""
        entries, q = self.entries(sequence), self.q[sequence].double()
        scores = SCALE * q @ entries.T
        tokens = torch.arange(len(entries), device=q.device)
        hidden = torch.arange(len(q) - 1, -1, -1, device=q.device) * self.causal
        scores.masked_fill_(tokens >= len(entries) - hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1).nan_to_num(0)
        return weights @ entries[:, :512], scores.logsumexp(-1), weights @ entries[:, :512].abs()

    def assert_right(self, out, lse):
        """Gives the relative L2 error."""
        results = zip(*map(self.expected, range(len(self.q))), strict=True)
        expected, expected_lse, magnitudes = map(torch.stack, results)
        torch.testing.assert_close(lse.double(), expected_lse, rtol=2e-5, atol=2e-5)
        # The weights are rounded to 16 bits, and partial results to FP16.
        share = torch.finfo(out.dtype).eps / 2 + 2**-10
        return reference.assert_near(out, expected, share * magnitudes)

    def check(self):
        device = self.q.device
        out = Guarded((*self.q.shape[:-1], 512), self.q.dtype, device)
        lse = Guarded(self.q.shape[:-1], torch.float32, device)
        self.run(out=(out.tensor, lse.tensor))
        out.assert_guards_intact()
        lse.assert_guards_intact()
        return self.assert_right(out.tensor, lse.tensor)


def make_batch(
    lengths, device, heads=16, tokens=1, page_size=64, dtype=torch.bfloat16, fp8=False, room=0
):
    """The pages are shuffled, and the table has `room` for more tokens than the longest has."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 2, dtype=torch.int32)
    width = -(-(max(lengths) + room) // page_size)
    table = _WILD_PAGES[torch.randint(4, (len(lengths), width))]
    slots = []
    for row, length, own in zip(table, lengths, pages[2:].split(counts), strict=True):
        row[: len(own)] = own
        slots.append((own[:, None] * page_size + torch.arange(page_size)).flatten()[:length])
    entries = torch.full((len(pages) * page_size, 576), torch.nan, device=device)
    entries[torch.cat(slots).to(device)] = torch.randn(sum(lengths), 576, device=device)
    scale = torch.tensor([0.013], device=device) if fp8 else None
    cache = (entries / scale).clamp(-448, 448).to(reference.FP8) if fp8 else entries.to(dtype)
    # Some rows attend to all tokens alike, and others to a few.
    shape = (len(lengths), tokens, heads)
    q = torch.randn(*shape, 576, device=device) * 2 ** (
        5 * torch.rand(*shape, 1, device=device) - 3
    )
    return Batch(
        q.to(dtype),
        cache.unflatten(0, (-1, page_size)),
        table.to(device),
        torch.tensor(lengths, dtype=torch.int32, device=device),
        scale,
    )

"""MLA decode over shuffled pages, with caches that take turns."""

from collections.abc import Callable

import torch
from torch import Tensor

import quantern
from quantern._outputs import LATENT_WIDTH, ROPE_WIDTH, ceil_div
from quantern.bench.cases import Case
from quantern.bench.timing import ROTATED_BYTES, Contender

_SOFTMAX_SCALE = 192**-0.5
QUERY_TOKENS = {"mla_2_tokens": 2, "mla_4_tokens": 4}
_PAGE_SIZES = {"mla_page16": 16, "mla_page1": 1}
# As a server has it, which sizes its table for DeepSeek-V3's longest context.
_CAPACITIES = {"mla_long_table": 163840}


class AttentionProblem:
    max_error = 0.003

    def __init__(self, case: Case, device: torch.device) -> None:
        sequences, heads, length = case.shape
        page_size = _PAGE_SIZES.get(case.family, 64)
        generator = torch.Generator(device).manual_seed(0)
        # Mixed lengths are spread evenly from near zero to twice their mean.
        spread = (2 * torch.randperm(sequences, generator=generator, device=device) + 1) / sequences
        self.lengths = (length * spread ** (case.family == "mla_mixed")).ceil().int()
        counts = [ceil_div(tokens, page_size) for tokens in self.lengths.tolist()]
        width = max(*counts, _CAPACITIES.get(case.family, 0) // page_size)
        self.table = torch.zeros(sequences, width, dtype=torch.int32, device=device)
        pages = torch.randperm(sum(counts), generator=generator, device=device).split(counts)
        for row, own in zip(self.table, pages, strict=True):
            row[: len(own)] = own

        def entries(*shape: int) -> Tensor:
            size = (*shape, LATENT_WIDTH + ROPE_WIDTH)
            return torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)

        self.q = entries(sequences, QUERY_TOKENS.get(case.family, 1), heads)
        cache = entries(sum(counts), page_size)
        self.cache_scale = None
        if case.family == "mla_fp8":
            cache, self.cache_scale = cache.to(torch.float8_e4m3fn), torch.ones(1, device=device)
        copies = min(max(ceil_div(ROTATED_BYTES, cache.nbytes), 2), 64) if cache.is_cuda else 1
        self.caches = [cache.clone() for _ in range(copies)]
        self.expected = torch.stack(
            [
                _attend(q, cache[own].flatten(0, 1)[:tokens])
                for q, own, tokens in zip(self.q, pages, self.lengths.tolist(), strict=True)
            ]
        )
        self.bytes = (
            int(self.lengths.sum()) * cache[0, 0].nbytes + self.q.nbytes + 2 * self.expected.numel()
        )

    def values(self, out: Tensor) -> Tensor:
        return out

    def ours(self, overlap: quantern.Overlap) -> Contender:
        def run(q: Tensor) -> Tensor:
            for cache in self.caches:
                out, _ = quantern.mla_decode(
                    q,
                    cache,
                    self.table,
                    self.lengths,
                    _SOFTMAX_SCALE,
                    cache_scale=self.cache_scale,
                    overlap=overlap,
                )
            return out

        return Contender(run, [self.q], repeats=len(self.caches))

    def peers(self) -> dict[str, Callable[[], Contender]]:
        return {}


def _attend(q: Tensor, entries: Tensor) -> Tensor:
    entries = entries.float()
    scores = _SOFTMAX_SCALE * q.float() @ entries.T
    for hidden, of_token in enumerate(reversed(scores.unbind())):
        of_token[:, max(len(entries) - hidden, 0) :] = -torch.inf
    return scores.softmax(-1).nan_to_num(0) @ entries[:, :LATENT_WIDTH]

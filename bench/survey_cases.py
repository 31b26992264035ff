"""Random cases from the layers of public models, split over 1 to 8 GPUs."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantern.bench.cases import (
    ATTENTION,
    CHAINS,
    EXPERTS,
    FAMILIES,
    LAYERS,
    ROW_OPS,
    Case,
    Shape,
    hadamard_block,
)

RANKS = (1, 2, 4, 8)
# The powers of two, and counts that leave a tile nearly empty or nearly full.
TOKENS = sorted([3, 5, 17, 33, 65, 100, 129, 200, 513, 1000, *(2**bits for bits in range(15))])
# Neighbours show where fewer tokens take longer than more.
NEIGHBOUR_PAIRS = 4
# The timing keeps up to 32 copies of a weight, and two of a cache or of a layer of experts.
MOST_WEIGHTS, MOST_EXPERT_WEIGHTS, MOST_CACHED_TOKENS = 2**29, 2**31, 2**20


class Model(NamedTuple):
    hidden: int
    heads: int
    cache_heads: int
    head_width: int
    intermediate: int
    gated: bool = True
    experts: tuple[int, int, int] | None = None  # The intermediate size, the count and top-k.
    query_rank: int | None = None  # Only of latent attention, where 0 is a plain projection.


MODELS = {
    "Llama 3 8B": Model(4096, 32, 8, 128, 14336),
    "Llama 3 70B": Model(8192, 64, 8, 128, 28672),
    "Qwen3 0.6B": Model(1024, 16, 8, 128, 3072),
    "Qwen3 1.7B": Model(2048, 16, 8, 128, 6144),
    "Qwen3 4B": Model(2560, 32, 8, 128, 9728),
    "Qwen3 14B": Model(5120, 40, 8, 128, 17408),
    "Qwen3 32B": Model(5120, 64, 8, 128, 25600),
    "Qwen3 235B": Model(4096, 64, 4, 128, 0, experts=(1536, 128, 8)),
    "Gemma 2 9B": Model(3584, 16, 8, 256, 14336),
    "Gemma 3 27B": Model(5376, 32, 16, 128, 21504),
    "Mistral Small 3": Model(5120, 32, 8, 128, 32768),
    "Mixtral 8x7B": Model(4096, 32, 8, 128, 0, experts=(14336, 8, 2)),
    "DeepSeek-V2-Lite": Model(2048, 16, 16, 128, 10944, experts=(1408, 64, 6), query_rank=0),
    "DeepSeek-V3": Model(7168, 128, 128, 128, 18432, experts=(2048, 256, 8), query_rank=1536),
    "Qwen3-VL's vision tower": Model(1152, 16, 16, 72, 4304, gated=False),
}


def _linears(model: Model, ranks: int) -> Iterator[Shape]:
    """Outputs and inputs, with projections merged as engines merge them."""
    heads = model.heads // ranks
    yield model.hidden, heads * model.head_width
    if model.query_rank is None:
        yield (heads + 2 * max(model.cache_heads // ranks, 1)) * model.head_width, model.hidden
    else:
        yield model.query_rank + 576, model.hidden
        yield heads * 192, model.query_rank or model.hidden
        yield heads * 256, 512
    if intermediate := model.intermediate // ranks:
        yield intermediate * (2 if model.gated else 1), model.hidden
        yield model.hidden, intermediate


def _sizes_in(model: Model, ranks: int, family: str) -> list[Shape]:
    topic = FAMILIES[family].topic
    if topic == ROW_OPS:
        gates = "silu" in family or "gelu" in family
        width = model.intermediate // ranks if gates else model.hidden
        return [(width,)] if width and width % (hadamard_block(family) or 1) == 0 else []
    if topic == ATTENTION:
        lengths = () if model.query_rank is None else (304, 2000, 10000, 40000)
        return [(model.heads // ranks, length) for length in lengths]
    if topic == EXPERTS:
        if model.experts is None:
            return []
        whole, count, top_k = model.experts
        fits = 3 * count * model.hidden * whole // ranks <= MOST_EXPERT_WEIGHTS
        return [(model.hidden, whole // ranks, count, top_k)] if fits else []
    # As in their checkpoints, act-order has whole groups.
    step = 128 if family.endswith("act_order") else 16
    return [
        size
        for size in _linears(model, ranks)
        if size[0] % 8 == size[1] % step == 0
        and math.prod(size) <= MOST_WEIGHTS
        and size not in LAYERS
    ]


def sizes_of(family: str) -> list[Shape]:
    """All that follows the token count in a shape."""
    splits = itertools.product(MODELS.values(), RANKS)
    return sorted({size for model, ranks in splits for size in _sizes_in(model, ranks, family)})


def draw_cases(families: Sequence[str], layers: int, seed: int) -> list[Case]:
    """So many layers of each family, by default of all, each at several token counts."""
    known = [name for name, family in FAMILIES.items() if family.topic != CHAINS]
    if unknown := set(families) - set(known):
        raise ValueError(f"family is {min(unknown)!r}, expected one of {', '.join(known)}")
    cases = []
    for family in dict.fromkeys(families or known):
        source, sizes = random.Random(f"{family} {seed}"), sizes_of(family)
        for size in source.sample(sizes, min(layers, len(sizes))):
            is_attention = FAMILIES[family].topic == ATTENTION
            counts = [n for n in TOKENS if not is_attention or n * size[1] <= MOST_CACHED_TOKENS]
            pairs = source.sample(list(itertools.pairwise(counts)), NEIGHBOUR_PAIRS)
            cases += [Case(family, (n, *size)) for n in sorted(set(itertools.chain(*pairs)))]
    return cases

"""Where results are slower than they should be on any shape."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantern.bench.cases import ATTENTION, CHAINS, EXPERTS, FAMILIES, Shape
from quantern.bench.measure import Result
from records import DENSE, RESULTS, operations, read_results, roofline


class Gap(NamedTuple):
    result: Result
    allowed_us: float
    rule: str

    @property
    def excess(self) -> float:
        return self.result.us_default / self.allowed_us


def curves(results: Sequence[Result]) -> dict[tuple[str, Shape], list[Result]]:
    """Each family's layers, in the order of their token counts."""
    found = defaultdict(list)
    for result in sorted(results, key=lambda result: result.case.shape[0]):
        found[result.case.family, result.case.shape[1:]].append(result)
    return found


def _nearest(result: Result, recorded: Sequence[Result]) -> Result:
    """Of its family, by the ratios of their bytes and of their arithmetic."""

    def place(of: Result) -> tuple[float, float]:
        return math.log(max(of.bytes, 1)), math.log(operations(of.case))

    own = (other for other in recorded if other.case.family == result.case.family)
    return min(own, key=lambda other: math.dist(place(other), place(result)))


def _limits(result: Result, card: str, recorded: Sequence[Result]) -> Iterator[tuple[float, str]]:
    topic, least = FAMILIES[result.case.family].topic, roofline(result, card)
    if topic in DENSE:
        factor = 1.15 if result.case.shape[0] <= 32 else 1.6
        yield factor * least + 3, f"{factor} x roofline + 3 µs"
    elif topic in (EXPERTS, ATTENTION):
        model = _nearest(result, recorded)
        ratio = model.us_default / roofline(model)
        yield 1.15 * ratio * least, f"1.15 x the roofline ratio of {model.case.key[1]}"
    if topic != CHAINS:  # Its peers are Quantern's own other interfaces.
        yield from ((microseconds, peer) for peer, microseconds in result.us_peers.items())


def find_gaps(results: Sequence[Result], card: str) -> list[Gap]:
    """The worst first. A case is listed for each rule that it breaks."""
    recorded = [
        result
        for name in ("h100.csv", "h100-variants.csv")
        for result in read_results(RESULTS / name)[0]
    ]
    gaps = [Gap(result, *limit) for result in results for limit in _limits(result, card, recorded)]
    for curve in curves(results).values():
        for index, result in enumerate(curve[:-1]):
            larger = min(curve[index + 1 :], key=lambda other: other.us_default)
            rule = f"1.05 x its time for {larger.case.shape[0]} tokens"
            gaps.append(Gap(result, 1.05 * larger.us_default, rule))
    return sorted((gap for gap in gaps if gap.excess > 1), key=lambda gap: -gap.excess)

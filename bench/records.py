"""Reads the files that `quantern bench --csv` writes, and gives a result's roofline."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from quantern._outputs import LATENT_WIDTH, ROPE_WIDTH
from quantern.bench.attention import QUERY_TOKENS
from quantern.bench.cases import (
    ATTENTION,
    CHAINS,
    EXPERTS,
    FAMILIES,
    GEMMS,
    SCALED,
    WEIGHT_ONLY,
    Case,
)
from quantern.bench.decoder import HIDDEN, INTERMEDIATE, QKV
from quantern.bench.experts import experts_of
from quantern.bench.measure import Result
from quantern.bench.report import RECORDED_CARD

RESULTS = Path(__file__).parent / "results"
DENSE = (GEMMS, SCALED, WEIGHT_ONLY)


class Rates(NamedTuple):
    """What a card reaches, per microsecond."""

    bytes: float
    operations_8_bit: float = 1.5e9
    operations_16_bit: float = 0.8e9


# The H200's is the H100's share of its peak, 94%.
RATES = {RECORDED_CARD: Rates(3.16e6), "NVIDIA H200": Rates(4.53e6)}


def _result(row: dict[str, str]) -> Result:
    sizes = [int(size) for size in re.findall(r"[0-9]+", row["case"])]
    if FAMILIES[row["family"]].topic == ATTENTION:
        sizes[:2] = sizes[1::-1]  # Its key starts with the heads.
    times = {name[3:]: float(text) for name, text in row.items() if name.startswith("us_") and text}
    default, chained = times.pop("default"), times.pop("chained", float("nan"))
    times.pop("recorded", None)
    moved = round(float(row.get("gb_per_s", 0)) * 1e3 * default)
    return Result(Case(row["family"], tuple(sizes)), moved, default, chained, times)


def read_results(path: Path) -> tuple[list[Result], str]:
    """With the card that they are from."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows or not rows[0].keys() >= {"family", "case", "us_default", "card"}:
        raise ValueError(f"{path} has no results, expected a file from `quantern bench --csv`")
    return [_result(row) for row in rows], rows[0]["card"]


def operations(case: Case) -> int:
    """Multiplications and additions on the tensor cores. Row ops have none."""
    topic = FAMILIES[case.family].topic
    if topic in DENSE:
        tokens, channels, width = case.shape
        return 2 * tokens * channels * width
    if topic == EXPERTS:
        model = experts_of(case)
        return 6 * case.shape[0] * (model.top_k + model.shared) * model.hidden * model.intermediate
    if topic == ATTENTION:
        rows = case.rows * QUERY_TOKENS.get(case.family, 1)
        return 2 * rows * case.shape[2] * (2 * LATENT_WIDTH + ROPE_WIDTH)
    if topic == CHAINS:
        return 2 * case.shape[0] * HIDDEN * (QKV + HIDDEN + 3 * INTERMEDIATE)
    return 0


def roofline(result: Result, card: str = RECORDED_CARD) -> float:
    """The microseconds that the bytes take, or the arithmetic if that is longer."""
    if card not in RATES:
        raise ValueError(f"the card is {card}, expected one whose rates are known: {list(RATES)}")
    rates, family = RATES[card], result.case.family
    is_wide = FAMILIES[family].topic == ATTENTION or "a16" in family
    is_wide |= family in ("bf16_gemm", "awq_direct")
    arithmetic = rates.operations_16_bit if is_wide else rates.operations_8_bit
    return max(result.bytes / rates.bytes, operations(result.case) / arithmetic)

"""Benchmark results as a table, a CSV file and a chart."""

import csv
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

from rich.table import Table

from quantern.bench.cases import FAMILIES
from quantern.bench.measure import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RECORDED_CARD = "NVIDIA H100 80GB HBM3"


def _peer_names(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.us_peers))


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _rate(result: Result) -> str:
    """Gigabytes per second of a default call."""
    return f"{result.bytes / result.us_default / 1e3:.0f}"


def _recorded_peer(result: Result, card: str) -> tuple[float, str] | None:
    """Times from another card would not be comparable."""
    return result.case.recorded_peer() if card == RECORDED_CARD else None


def source_version() -> str:
    """The commit if this runs from a checkout, and otherwise the release."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return metadata.version("quantern")
    describe = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip()


def table(results: Sequence[Result], card: str) -> Table:
    peers = _peer_names(results)
    grid = Table("family", "shape", title=f"Microseconds per call on {card}", box=None)
    for heading in ("default", "chained", "GB/s", *peers, "best peer (recorded)", "speed-up"):
        grid.add_column(heading.replace("_", " "), justify="right")
    for result in results:
        ours = [_figure(result.us_default), _figure(result.us_chained), _rate(result)]
        recorded = []
        if peer := _recorded_peer(result, card):
            speedups = f"{peer[0] / result.us_default:.2f} / {peer[0] / result.us_chained:.2f}"
            recorded = [_figure(peer[0]), speedups]
        grid.add_row(
            *result.case.key, *ours, *(_figure(result.us_peers.get(p)) for p in peers), *recorded
        )
    return grid


def write_csv(results: Sequence[Result], card: str, version: str, path: Path) -> None:
    peers = _peer_names(results)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        ours = ["family", "case", "us_default", "us_chained", "card", "commit", "gb_per_s"]
        writer.writerow([*ours, *(f"us_{peer}" for peer in peers), "us_recorded", "recorded_peer"])
        for result in results:
            recorded_us, recorded_name = _recorded_peer(result, card) or (None, "")
            times = [*map(result.us_peers.get, peers), recorded_us]
            figures = [_figure(result.us_default), _figure(result.us_chained), card, version]
            writer.writerow(
                [*result.case.key, *figures, _rate(result), *map(_figure, times), recorded_name]
            )


def _draw(axes: "Axes", results: Sequence[Result], card: str) -> None:
    """Speed-ups by family and token count: a bar for the geometric mean, a dot for each case."""
    recorded = [_recorded_peer(result, card) for result in results]
    all_recorded = all(recorded)
    groups: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for result, peer in zip(results, recorded, strict=True):
        if not (all_recorded or result.us_peers):
            continue
        baseline = peer[0] if all_recorded and peer else min(result.us_peers.values())
        shape = result.case.shape
        label = f"{FAMILIES[result.case.family].label.format(*shape)}\nM = {shape[0]}"
        groups[label].append((baseline / result.us_default, baseline / result.us_chained))

    for mode, (name, color) in enumerate((("default", "#4477aa"), ("chained", "#ee9944"))):
        places = [index + 0.4 * mode - 0.2 for index in range(len(groups))]
        speedups = [[pair[mode] for pair in pairs] for pairs in groups.values()]
        means = [geometric_mean(values) for values in speedups]
        axes.bar(places, means, 0.38, label=name, color=color)
        for place, mean, values in zip(places, means, speedups, strict=True):
            axes.text(place, 0, f"{mean:.2f}\n", ha="center", va="bottom", color="white", size=7)
            axes.plot([place] * len(values), values, ".", color="#333333", markersize=3)
    axes.axhline(1, color="#333333", linewidth=0.8)
    axes.set_xticks(range(len(groups)), list(groups), size=8)
    axes.set_ylabel(f"over the fastest {'recorded' if all_recorded else 'timed'} peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.15)
    axes.legend(frameon=False, ncols=2)


def write_chart(results: Sequence[Result], card: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        panels[FAMILIES[result.case.family].topic].append(result)
    figure = Figure(figsize=(10, 3.6 * len(panels)), layout="constrained")
    for index, (title, members) in enumerate(panels.items(), 1):
        _draw(
            figure.add_subplot(len(panels), 1, index, title=f"{title}: speed-up on {card}"),
            members,
            card,
        )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantern"}):
        figure.savefig(path)

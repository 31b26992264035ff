"""Times shapes that nobody tuned, and lists where they are slow.

python bench/survey.py time survey.csv --seed 1
python bench/survey.py report survey.csv --chart survey.svg
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

from gaps import curves, find_gaps
from quantern.bench.measure import Result, WrongResultError, default_device, device_name, measure
from quantern.bench.report import source_version, write_csv
from records import read_results, roofline
from survey_cases import draw_cases

CHART_COLUMNS = 5


def time_cases(arguments: argparse.Namespace) -> None:
    cases = draw_cases(arguments.families, arguments.layers, arguments.seed)
    # A large case leaves the clocks low, which would slow a small one right behind it.
    cases.sort(key=lambda case: case.rows)
    device, version = default_device(), source_version()
    results: list[Result] = []
    wrong = []
    arguments.csv.parent.mkdir(parents=True, exist_ok=True)
    for case in track(cases, "Timing", console=Console(stderr=True), transient=True):
        try:
            results.append(measure(case, device, not arguments.no_peers))
        except WrongResultError as error:
            wrong.append(str(error))
        # A run that is cut short keeps what it has.
        write_csv(results, device_name(device), version, arguments.csv)
    if wrong:
        sys.exit("\n".join(wrong))


def write_chart(results: Sequence[Result], card: str, path: Path) -> None:
    """Time over roofline against tokens: a panel for each family, and a line for each layer."""
    from matplotlib.figure import Figure

    families = list(dict.fromkeys(result.case.family for result in results))
    rows = -(-len(families) // CHART_COLUMNS)
    figure = Figure(figsize=(3 * CHART_COLUMNS, 2.4 * rows + 0.6), layout="constrained")
    figure.suptitle(f"Time over roofline on {card}")
    figure.supxlabel("tokens")
    panels = {
        family: figure.add_subplot(rows, CHART_COLUMNS, index, title=family, xscale="log")
        for index, family in enumerate(families, 1)
    }
    for (family, size), curve in curves(results).items():
        ratios = [result.us_default / roofline(result, card) for result in curve]
        tokens = [result.case.shape[0] for result in curve]
        panels[family].plot(tokens, ratios, ".-", label="x".join(map(str, size)) or family)
    for panel in panels.values():
        panel.set_yscale("log", base=2)
        panel.set_ylim(0.9, max(panel.get_ylim()[1], 2))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.legend(fontsize=6, frameon=False)
    figure.savefig(path)


def report(arguments: argparse.Namespace) -> None:
    results, card = read_results(arguments.csv)
    gaps = find_gaps(results, card)
    table = Table("family", "shape", "µs", "allowed", "excess", "by", box=None)
    for gap in gaps:
        times = f"{gap.result.us_default:.2f}", f"{gap.allowed_us:.2f}"
        table.add_row(*gap.result.case.key, *times, f"{gap.excess - 1:.0%}", gap.rule)
    console = Console(width=120, markup=False)
    console.print(table)
    console.print(f"{len({gap.result.case for gap in gaps})} of {len(results)} cases miss a target")
    if arguments.chart:
        write_chart(results, card, arguments.chart)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("time", help="draw cases, check them and time them")
    timing.add_argument("csv", type=Path, help="where the results go")
    timing.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    timing.add_argument("--layers", type=int, default=1, help="of each family; default: 1")
    timing.add_argument("--seed", type=int, default=0, help="another gives fresh cases")
    timing.add_argument("--no-peers", action="store_true", help="time only Quantern")
    timing.set_defaults(run=time_cases)
    reporting = commands.add_parser("report", help="list the missed targets; it needs no GPU")
    reporting.add_argument("csv", type=Path, help="from `time`, or from `quantern bench`")
    reporting.add_argument("--chart", type=Path, metavar="FILE")
    reporting.set_defaults(run=report)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

"""The `quantern` command."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from quantern.bench import report
from quantern.bench.cases import FAMILIES, Case, parse_shape, select_cases
from quantern.bench.measure import default_device, device_name, measure
from quantern.demo import run_demo

_CHART_TYPES = (".svg", ".png", ".pdf")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantern", description="Try and time Quantern's kernels."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run a block-FP8 layer beside torch's BF16 one")
    bench = commands.add_parser("bench", help="time ops beside their peers")
    bench.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    bench.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help="tokens x outputs x inputs, such as 1x4096x4096; or tokens x width; or tokens;"
        " for mla, sequences x heads x length",
    )
    bench.add_argument("--no-peers", action="store_true", help="time only Quantern")
    bench.add_argument("--csv", type=Path, metavar="FILE", help="write the results here")
    bench.add_argument("--chart", type=Path, metavar="FILE", help=", ".join(_CHART_TYPES))
    for command in (demo, bench):
        command.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if any")
    return parser


def _cases(arguments: argparse.Namespace, device: torch.device) -> list[Case]:
    shapes = [parse_shape(text) for text in arguments.shapes or ()]
    cases = select_cases(arguments.families, shapes)
    if not shapes and device.type == "cpu":
        raise ValueError("the standard cases need a GPU; give --shapes to time the CPU backend")
    return cases


def _prepare_outputs(arguments: argparse.Namespace) -> None:
    """Fails now rather than after the run."""
    if arguments.chart and arguments.chart.suffix.lower() not in _CHART_TYPES:
        raise ValueError(f"--chart is {arguments.chart}, expected one of {', '.join(_CHART_TYPES)}")
    if arguments.chart and find_spec("matplotlib") is None:
        raise ValueError("--chart needs `pip install matplotlib`")
    for path in filter(None, (arguments.csv, arguments.chart)):
        if path.is_dir():
            raise ValueError(f"{path} is a folder, expected a file name")
        path.parent.mkdir(parents=True, exist_ok=True)


def _bench(arguments: argparse.Namespace, device: torch.device, console: Console) -> None:
    cases = _cases(arguments, device)
    _prepare_outputs(arguments)
    card, version = device_name(device), report.source_version()
    progress = track(cases, "Timing", console=Console(stderr=True), transient=True)
    results = [measure(case, device, not arguments.no_peers) for case in progress]

    console.print(report.table(results, card))
    failures = {name: reason for result in results for name, reason in result.failures.items()}
    for name, reason in failures.items():
        console.print(f"{name} has no time for some cases, such as: {reason}", markup=False)
    if arguments.csv:
        report.write_csv(results, card, version, arguments.csv)
    if arguments.chart:
        report.write_chart(results, card, arguments.chart)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    device = torch.device(arguments.device) if arguments.device else default_device()
    console = Console()
    if not console.is_terminal:
        console.width = 120
    try:
        if arguments.command == "demo":
            run_demo(device, console)
        else:
            _bench(arguments, device, console)
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(1, f"quantern: {error}\n")

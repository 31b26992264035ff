"""`quantern bench`."""

import argparse
from importlib.util import find_spec

import torch
from rich.console import Console
from rich.progress import track

from quantern.bench import report
from quantern.bench.cases import Case, parse_shape, select_cases
from quantern.bench.measure import device_name, measure
from quantern.options import is_batch_invariant, set_batch_invariant

CHART_TYPES = (".svg", ".png", ".pdf")
_MODEL_TOKENS = {"cuda": [1, 16, 256, 4096], "cpu": [1]}


def _cases(arguments: argparse.Namespace, device: torch.device) -> list[Case]:
    shapes = [parse_shape(text) for text in arguments.shapes or ()]
    if arguments.model is not None:
        from quantern.bench.model_cases import model_cases  # It needs transformers.

        if arguments.families or any(len(shape) > 1 for shape in shapes):
            raise ValueError(
                "--model is given, expected no family, and only token counts as shapes"
            )
        tokens = [shape[0] for shape in shapes] or _MODEL_TOKENS[device.type]
        return model_cases(arguments.model, arguments.scheme, tokens, arguments.trust_remote_code)
    cases = select_cases(arguments.families, shapes)
    if not shapes and device.type == "cpu":
        raise ValueError("the standard cases need a GPU; give --shapes to time the CPU backend")
    return cases


def _prepare_outputs(arguments: argparse.Namespace) -> None:
    """Fails now rather than after the run."""
    if arguments.chart and arguments.chart.suffix.lower() not in CHART_TYPES:
        raise ValueError(f"--chart is {arguments.chart}, expected one of {', '.join(CHART_TYPES)}")
    if arguments.chart and find_spec("matplotlib") is None:
        raise ValueError("--chart needs `pip install matplotlib`")
    for path in filter(None, (arguments.csv, arguments.chart)):
        if path.is_dir():
            raise ValueError(f"{path} is a folder, expected a file name")
        path.parent.mkdir(parents=True, exist_ok=True)


def run_bench(arguments: argparse.Namespace, console: Console) -> None:
    device = arguments.device
    cases = _cases(arguments, device)
    _prepare_outputs(arguments)
    card, version = device_name(device), report.source_version()
    progress = track(cases, "Timing", console=Console(stderr=True), transient=True)
    was_invariant = is_batch_invariant()
    set_batch_invariant(was_invariant or arguments.batch_invariant)
    try:
        results = [measure(case, device, not arguments.no_peers) for case in progress]
    finally:
        set_batch_invariant(was_invariant)

    console.print(report.table(results, card))
    failures = {name: reason for result in results for name, reason in result.failures.items()}
    for name, reason in failures.items():
        console.print(f"{name} has no time for some cases, such as: {reason}", markup=False)
    if arguments.csv:
        report.write_csv(results, card, version, arguments.csv)
    if arguments.chart:
        report.write_chart(results, card, arguments.chart)

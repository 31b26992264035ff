"""The `quantern` command."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import torch
from rich.console import Console

from quantern.bench.cases import FAMILIES
from quantern.bench.command import CHART_TYPES, run_bench
from quantern.bench.measure import default_device
from quantern.demo import DEMO_MODEL, DEMO_PROMPT, run_demo
from quantern.info import print_info

_MODEL_HELP = "a folder, or a name on the Hugging Face Hub"


def _at_least(least: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"it is {text}, expected {least} or more")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantern", description="Run, check and time quantized models and their kernels."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    generate = commands.add_parser("generate", help="stream a model's answer to a prompt")
    generate.add_argument("model", help=_MODEL_HELP)
    generate.add_argument("--prompt", required=True)
    generate.add_argument("--raw", action="store_true", help="use no chat template")
    generate.add_argument("--max-tokens", type=_at_least(1), default=256, help="default: 256")
    generate.add_argument(
        "--temperature", type=_at_least(0, float), help="0 is greedy; default: the model's own"
    )
    generate.add_argument("--seed", type=int)

    check = commands.add_parser("check", help="measure what quantization costs a model")
    check.add_argument("model", help=_MODEL_HELP)
    check.add_argument("--text", type=Path, required=True, metavar="FILE", help="in UTF-8")
    check.add_argument(
        "--reference",
        metavar="MODEL",
        help="default: with --scheme the unquantized model, and else the dequantized one",
    )
    check.add_argument("--window", type=_at_least(2), default=512, help="tokens; default: 512")
    check.add_argument("--max-tokens", type=_at_least(2), help="default: the whole text")

    info = commands.add_parser("info", help="show the build, the cards and what will run")
    info.add_argument("model", nargs="?", help=f"{_MODEL_HELP}, to load and describe")

    bench = commands.add_parser("bench", help="time ops beside their peers")
    bench.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    bench.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help="tokens x outputs x inputs, such as 1x4096x4096; or tokens x width; or tokens;"
        " for mla, sequences x heads x length",
    )
    bench.add_argument("--model", help=f"time this model's layers: {_MODEL_HELP}")
    bench.add_argument("--no-peers", action="store_true", help="time only Quantern")
    bench.add_argument("--batch-invariant", action="store_true", help="time that mode")
    bench.add_argument("--csv", type=Path, metavar="FILE", help="write the results here")
    bench.add_argument("--chart", type=Path, metavar="FILE", help=", ".join(CHART_TYPES))

    demo = commands.add_parser("demo", help="time a layer, and generate text with a small model")
    demo.add_argument("--model", default=DEMO_MODEL, help=f"an unquantized one: {_MODEL_HELP}")

    for command in (generate, check, info):
        command.add_argument(
            "--dtype", choices=("bfloat16", "float16"), help="default: the checkpoint's"
        )
    for command in (generate, check, info, bench):
        command.add_argument(
            "--scheme", help="quantize first: fp8-block, fp8-dynamic, int8, w8a16 or w4a16"
        )
        command.add_argument(
            "--trust-remote-code", action="store_true", help="run the model's own Python files"
        )
    for command in (generate, check, info, bench, demo):
        command.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if any")
    return parser


def _run_with_model(arguments: argparse.Namespace) -> None:
    getattr(import_module("quantern.models.commands"), f"run_{arguments.command}")(arguments)


def _explained(error: BaseException) -> str:
    """With what the JSON decoder said, which transformers leaves out."""
    cause = error.__context__
    return f"{error} {cause}" if isinstance(cause, json.JSONDecodeError) else str(error)


def _run(arguments: argparse.Namespace, console: Console) -> None:
    if arguments.command == "bench":
        run_bench(arguments, console)
    elif arguments.command == "demo":
        run_demo(arguments.device, console)
        print(f"\n{arguments.model}, rounded to block FP8, is asked: {DEMO_PROMPT}", flush=True)
        options = ["--scheme", "fp8-block", "--max-tokens", "48", "--prompt", DEMO_PROMPT]
        options += ["--device", arguments.device.type, "--", arguments.model]
        try:
            _run_with_model(_parser().parse_args(["generate", *options]))
        except (OSError, ImportError) as error:
            print(f"No text, since the model cannot be loaded here: {_explained(error)}")
    else:
        if arguments.command == "info":
            print_info()
        if arguments.model is not None:
            _run_with_model(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    if getattr(arguments, "scheme", None) and arguments.model is None:
        parser.error(f"--scheme is {arguments.scheme}, expected a model with it")
    arguments.device = torch.device(arguments.device) if arguments.device else default_device()
    console = Console()
    if not console.is_terminal:
        console.width = 120
    try:
        _run(arguments, console)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        parser.exit(1, f"quantern: {_explained(error)}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")

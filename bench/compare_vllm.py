"""Compares stock vLLM with Quantern: GSM8K, time to first token, and time per token.

It needs vLLM, and for GSM8K also lm-eval. Each engine runs in a process of its own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PRESETS = {
    "qwen3-moe": "Qwen/Qwen3-30B-A3B-FP8",
    "qwen3-vl": "Qwen/Qwen3-VL-2B-Instruct-FP8",
    "deepseek-coder": "nm-testing/DeepSeek-Coder-V2-Lite-Instruct-FP8-dynamic",
}
ENGINES = {"vLLM": {}, "Quantern": {"quantization": "quantern"}}
REPEATS, TOKEN_IDS = 5, range(100, 10000)


def at_least(least: int) -> Any:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"is {text}, expected at least {least}")
        return int(text)

    return integer


def engine_options(text: str) -> dict[str, Any]:
    options = json.loads(text)
    if not isinstance(options, dict) or "quantization" in options:
        raise argparse.ArgumentTypeError(f"is {text}, expected a JSON object without quantization")
    return options


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a model's name or folder, or one of {', '.join(PRESETS)}")
    add("--questions", type=at_least(0), default=1319, help="of GSM8K; 0 leaves it out")
    add("--batches", type=at_least(1), nargs="+", default=[1, 16, 64], help="sequences at a time")
    add("--prompt-tokens", type=at_least(1), default=1024)
    add("--new-tokens", type=at_least(2), default=128)
    add("--deep-gemm", nargs="+", choices="01", default=["0", "1"], help="VLLM_USE_DEEP_GEMM")
    add("--engine-options", type=engine_options, default={}, help="for vllm.LLM, in JSON")
    add("--child", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def seconds(engine: Any, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    """The median. Each prompt is new, so the prefix cache has none of it."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    times = []
    for _ in range(1 + REPEATS):
        prompts = [
            {"prompt_token_ids": random.choices(TOKEN_IDS, k=prompt_tokens)} for _ in range(batch)
        ]
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(arguments: argparse.Namespace, name: str) -> dict[str, str]:
    model = PRESETS.get(arguments.model, arguments.model)
    length = max(4096, arguments.prompt_tokens + arguments.new_tokens)
    options = {"max_model_len": length} | arguments.engine_options | ENGINES[name]
    figures = {}
    if arguments.questions:
        import lm_eval
        from lm_eval.models.vllm_causallms import VLLM

        harness = VLLM(pretrained=model, batch_size="auto", **options)
        report = lm_eval.simple_evaluate(
            harness, tasks=["gsm8k"], num_fewshot=5, limit=arguments.questions
        )
        scores, engine = report["results"]["gsm8k"], harness.model
        error = scores["exact_match_stderr,flexible-extract"]
        figures["GSM8K"] = f"{scores['exact_match,flexible-extract']:.3f}" + (
            f" ± {error:.3f}" if isinstance(error, float) else ""
        )
    else:
        from vllm import LLM

        engine = LLM(model, **options)

    random.seed(0)
    for batch in arguments.batches:
        first, whole = (
            seconds(engine, batch, arguments.prompt_tokens, count)
            for count in (1, arguments.new_tokens)
        )
        each = (whole - first) / (arguments.new_tokens - 1)
        figures[f"First token, batch {batch} (ms)"] = f"{1e3 * first:.1f}"
        figures[f"Per token, batch {batch} (ms)"] = f"{1e3 * each:.2f}"
    return figures


def run_child(name: str, deep_gemm: str) -> dict[str, str]:
    """Empty if it fails. Its log goes to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "figures.json"
        command = [sys.executable, __file__, "--child", name, str(result), *sys.argv[1:]]
        environment = os.environ | {"VLLM_USE_DEEP_GEMM": deep_gemm}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=False)
        figures: dict[str, str] = json.loads(result.read_text()) if result.exists() else {}
    return figures


def main() -> None:
    arguments = parse_arguments()
    if arguments.child:
        name, result = arguments.child
        Path(result).write_text(json.dumps(measure(arguments, name)))
        return

    columns = {
        f"{name}, DeepGEMM {deep_gemm}": run_child(name, deep_gemm)
        for deep_gemm in arguments.deep_gemm
        for name in ENGINES
    }
    print("| |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for row in max(columns.values(), key=len):
        cells = (figures.get(row, "failed") for figures in columns.values())
        print("|", row, "|", " | ".join(cells), "|")
    if failed := [name for name, figures in columns.items() if not figures]:
        sys.exit(f"These runs failed; the log above says why: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

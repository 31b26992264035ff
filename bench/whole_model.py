"""Times whole models with random weights, after 512 tokens of context. It needs a GPU.

    python bench/whole_model.py FOLDER [RUN ...]

It writes the checkpoints that it loads into FOLDER: 45 GB for all runs. Their layers are copies of
one, which changes no time.
"""

import argparse
import itertools
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

import quantern
from quantern.models.building import plain_linear
from quantern.models.experts import unstacked
from quantern.models.generation import compile_settings
from quantern.models.timing import Stopwatch

CONTEXT, NEW_TOKENS, REPEATS = 512, 128, 3
_SHARED: dict[str, Any] = {
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
MODELS = {
    "qwen3-8b": lambda layers=36: Qwen3Config(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        **_SHARED,
    ),
    "qwen3-30b-a3b": lambda layers=48: Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=layers,
        num_key_value_heads=4,
        **_SHARED,
    ),
}
FORMATS: dict[str, tuple[dict[str, Any], Callable[..., Any]]] = {
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        quantern.nn.Fp8BlockLinear.from_linear,
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        lambda linear: quantern.nn.WeightOnlyLinear.from_linear(linear, quantern.Awq()),
    ),
}
# The model, its format, and its loop: fast decoding, or transformers' own, eager or compiled.
RUNS = {
    "8b-fp8": ("qwen3-8b", "fp8", "fast"),
    "8b-awq": ("qwen3-8b", "awq", "fast"),
    "30b-fp8": ("qwen3-30b-a3b", "fp8", "fast"),
    "8b-fp8-eager": ("qwen3-8b", "fp8", "eager"),
    "8b-fp8-pass": ("qwen3-8b", "fp8", "pass"),
    "8b-bf16-inductor": ("qwen3-8b", None, "inductor"),
}
_LOOP_OPTIONS = {"pass": compile_settings(), "inductor": {"cache_implementation": "static"}}


def random_model(config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def stored_tensors(layer: Any, quantize: Callable[..., Any]) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in layer.state_dict().items():
        module, _, name = key.rpartition(".")
        if tensor.dim() == 3:
            linears = {f"{module}.{own}": part for own, _, part in unstacked({name: tensor})}
        elif module.endswith("_proj"):
            linears = {module: tensor}
        else:
            yield key, tensor
            continue
        for linear, weight in linears.items():
            yield from quantize(plain_linear(weight)).state_dict(prefix=f"{linear}.").items()


def write_checkpoint(name: str, format_: str, folder: Path) -> None:
    config, (quantization, quantize) = MODELS[name](), FORMATS[format_]
    model = random_model(MODELS[name](1))
    layer = {key: tensor.cpu() for key, tensor in stored_tensors(model.model.layers[0], quantize)}
    shards = [{k: t.cpu() for k, t in model.state_dict().items() if ".layers." not in k}]
    for index in range(config.num_hidden_layers):
        shards.append({f"model.layers.{index}.{key}": tensor for key, tensor in layer.items()})
    files = [f"model-{index:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_file, shards, (folder / file for file in files)))
    places = {key: file for shard, file in zip(shards, files, strict=True) for key in shard}
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config.quantization_config, config.dtype = quantization, torch.bfloat16
    config.save_pretrained(folder)


def load(run: str, root: Path) -> Any:
    name, format_, loop = RUNS[run]
    if format_ is None:
        return random_model(MODELS[name]())
    folder = root / f"{name}-{format_}"
    if not (folder / "config.json").exists():
        write_checkpoint(name, format_, folder)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = quantern.from_pretrained(folder, fast_decoding=loop == "fast")
    torch.cuda.synchronize()
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(
        f"{run}: loaded {size / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s, with a peak of"
        f" {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"
    )
    return model


def generate(run: str, model: Any, batch: int, tokens: int = NEW_TOKENS) -> Stopwatch:
    ids = torch.randint(model.config.vocab_size, (batch, CONTEXT), device="cuda")
    watch = Stopwatch()
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "streamer": watch}
    model.generate(ids, **options, **_LOOP_OPTIONS.get(RUNS[run][2], {}))
    return watch


def report(run: str, model: Any, batch: int) -> None:
    watches = [generate(run, model, batch) for _ in range(REPEATS)]
    rate = statistics.median(watch.rate_after(1) for watch in watches)
    first = statistics.median(watch.seconds_to(1) for watch in watches)
    print(f"{run}, batch {batch}: {batch * rate:.1f} tokens/s, the first in {1e3 * first:.0f} ms")


def profile(run: str, model: Any, steps: int = 16) -> None:
    """Kernels overlap, so each is charged the time from the previous one's end to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        generate(run, model, 1, steps + 4)
    events = [e for e in trace.events() if e.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    choices = [index for index, event in enumerate(events) if "ArgMax" in event.name]
    times: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for before, event in itertools.pairwise(events[choices[-steps - 1] : choices[-1] + 1]):
        times[event.name] += (event.time_range.end - before.time_range.end) / steps
        counts[event.name] += 1
    print(f"{run}: a step takes {times.total():.0f} µs under the profiler")
    for name, microseconds in times.most_common(14):
        print(f"  {microseconds:7.1f} µs {counts[name] / steps:4.0f} x {name[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    arguments = parser.parse_args()
    for run in arguments.runs:
        model = load(run, arguments.folder)
        for batch in (1, 16) if RUNS[run][2] == "fast" else (1,):
            generate(run, model, batch)
            report(run, model, batch)
        profile(run, model)
        del model


if __name__ == "__main__":
    main()

"""The commands that load a model. Text and results go to stdout, and the rest to stderr."""

import argparse
import math
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from transformers import AutoTokenizer, TextStreamer

from quantern.models.experts import LoopedExperts
from quantern.models.generation import decoding_path
from quantern.models.loading import from_pretrained
from quantern.models.quality import measure_quality
from quantern.models.schemes import QuantizedLinear
from quantern.models.timing import Stopwatch
from quantern.nn._experts import Experts

# Until then, a decoding loop may still be compiling or capturing.
_WARM_TOKENS = 4


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe(model: Any) -> str:
    kinds = Counter(
        type(module).__name__
        for module in model.modules()
        if isinstance(module, QuantizedLinear | Experts | LoopedExperts)
    )
    layers = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    return f"{type(model).__name__} with {layers or 'no quantized layer (see --scheme)'}"


def _tokenizer(arguments: argparse.Namespace) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(
        arguments.model, trust_remote_code=arguments.trust_remote_code
    )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError(f"{arguments.model} has no vocabulary, expected the tokenizer's files too")
    return tokenizer


def _load(name: str, scheme: str | None, arguments: argparse.Namespace) -> Any:
    start = time.perf_counter()
    model = from_pretrained(
        name,
        scheme,
        device=arguments.device,
        dtype=arguments.dtype,
        fast_decoding=True,
        trust_remote_code=arguments.trust_remote_code,
    )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{name} is a {type(model).__name__}, expected a causal language model")
    _note(f"Loaded {describe(model)} on {model.device} in {time.perf_counter() - start:.1f} s.")
    return model


def run_generate(arguments: argparse.Namespace) -> None:
    model = _load(arguments.model, arguments.scheme, arguments)
    tokenizer = _tokenizer(arguments)
    if tokenizer.chat_template and not arguments.raw:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(model.device)
    if not ids.numel():
        raise ValueError(f"--prompt is {arguments.prompt!r}, expected at least one token")
    options: dict[str, Any] = {}
    if arguments.temperature is not None:
        options["do_sample"] = arguments.temperature > 0
        options |= {"temperature": arguments.temperature} if options["do_sample"] else {}
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    # cuDNN would plan its attention anew for each token of an eager loop.
    torch.backends.cuda.enable_cudnn_sdp(False)
    _note(f"Decoding: {decoding_path(model)}.")
    watch = Stopwatch(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=arguments.max_tokens,
        streamer=watch,
        **options,
    )
    summary = f"{watch.tokens} tokens, the first after {watch.seconds_to(1):.2f} s"
    if watch.tokens > _WARM_TOKENS:
        summary += f", then {watch.rate_after(_WARM_TOKENS):.1f} tokens/s"
    _note(f"{summary}.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def run_check(arguments: argparse.Namespace) -> None:
    text = _read_text(arguments.text)
    model = _load(arguments.model, arguments.scheme, arguments)
    ids = torch.tensor(_tokenizer(arguments)(text, verbose=False)["input_ids"], dtype=torch.int64)
    windows = [
        part for part in ids[: arguments.max_tokens].split(arguments.window) if len(part) > 1
    ]
    if not windows:
        raise ValueError(f"{arguments.text} gives no window of 2 tokens or more, expected one")
    other = arguments.reference or (arguments.model if arguments.scheme else None)
    reference = None if other is None else _load(other, None, arguments)
    progress = track(windows, "Scoring", console=Console(stderr=True), transient=True)
    quality = measure_quality(model, reference, progress)
    print(f"Tokens scored         {quality.tokens}")
    print(f"Perplexity            {quality.perplexity:.4f}")
    print(f"Reference             {other or 'the same weights, dequantized'}")
    print(f"Its perplexity        {quality.reference_perplexity:.4f}")
    print(f"KL divergence         {quality.divergence:.5f} nats a token")
    print(f"Same first choice     {quality.agreement:.1%}")
    if math.isnan(quality.perplexity) and model.dtype == torch.float16:
        _note("The model may overflow float16; try --dtype bfloat16.")


def run_info(arguments: argparse.Namespace) -> None:
    model = _load(arguments.model, arguments.scheme, arguments)
    print(f"Model       {describe(model)}")
    print(f"Decoding    {decoding_path(model)}")

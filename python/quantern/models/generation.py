"""Fast decoding: transformers' `generate`, with the fastest loop that the model allows."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, CompileConfig
from transformers.generation.configuration_utils import GenerationMode

from quantern.models.decoder import Decoder, obstacle
from quantern.options import Overlap

# What the fused loop takes, besides the fields of a generation config.
_ARGUMENTS = {"input_ids", "attention_mask", "streamer", "logits_processor", "stopping_criteria"}
# With any of these, the caller has chosen a loop or a cache.
_LOOP_CHOICES = {
    "assistant_model",
    "cache",
    "cache_implementation",
    "custom_generate",
    "past_key_values",
}
# A process captures one graph at a time, and torch's random numbers belong to that meanwhile.
_capturing = threading.Lock()


def decoding_path(model: Any) -> str:
    """In words, how fast decoding samples from this model."""
    if (reason := obstacle(model)) is None:
        return "fused decoder, in a CUDA graph" if model.device.type == "cuda" else "fused decoder"
    path = "compiled with the pass, in a CUDA graph" if _compiles(model) else "eager"
    return f"{path}, since {reason}"


def _compiles(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    fits = model._can_compile_fullgraph and (quantizer is None or quantizer.is_compileable)
    return model.device.type == "cuda" and fits


def compile_settings() -> dict[str, Any]:
    """Those under which transformers' own loop decodes through the pass, in a CUDA graph."""
    return {"cache_implementation": "static", "compile_config": CompileConfig(backend="quantern")}


class FastDecoding:
    def generate(self: Any, inputs: Tensor | None = None, *more: Any, **options: Any) -> Any:
        """As transformers', with greedy decoding and sampling in a CUDA graph."""
        if not more and _LOOP_CHOICES.isdisjoint(options):
            options = _loop_options(self, options) | options
        return super().generate(inputs, *more, **options)  # type: ignore[misc]


def _loop_options(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    config, further = model._prepare_generation_config(**{"generation_config": None} | options)
    given = {name for name, value in further.items() if value is not None and value is not False}
    samples = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    if not samples or not config.use_cache:
        return {}
    wants_more = config.return_dict_in_generate or config.prefill_chunk_size or config.stop_strings
    if not wants_more and given <= _ARGUMENTS and obstacle(model) is None:
        return {"custom_generate": functools.partial(_decode, options.get("streamer"))}
    return compile_settings() if _compiles(model) else {}


def prefill(model: Any, input_ids: Tensor, mask: Tensor, capacity: int) -> tuple[Tensor, Decoder]:
    """The last logits, from the model itself, and a decoder that goes on from there."""
    outputs = model(
        input_ids,
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        use_cache=True,
        logits_to_keep=1,
        return_dict=True,
    )
    cache: Any = next(value for value in outputs.values() if isinstance(value, Cache))
    # Each layer's is freed once it is copied.
    layers = (cache.layers.pop(0) for _ in range(len(cache.layers)))
    pairs = ((layer.keys, layer.values) for layer in layers)
    return outputs.logits[:, -1], Decoder(model, pairs, mask, capacity)


def captured(decoder: Decoder, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The decoder's step, as a CUDA graph where there is a GPU. Each result replaces the last."""
    if not like.is_cuda:
        return decoder.step
    tokens, graph = torch.empty_like(like), torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.device(like.device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = decoder.step(tokens, Overlap.CHAINED)

    def step(given: Tensor) -> Tensor:
        tokens.copy_(given)
        graph.replay()
        return logits

    return step


def _on_host_soon(tensor: Tensor) -> Callable[[], Tensor]:
    """What it returns waits for this tensor, and not for the work that is queued later."""
    if not tensor.is_cuda:
        return lambda: tensor
    copied = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copied

    return wait


def _capacity(length: int, limit: int) -> int:
    return min(2 * length + 1024, limit)


def _decode(
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_arguments: Any,
) -> Tensor:
    """Each step is queued before the host looks at the token that it takes."""
    mask = model_arguments.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask.to(input_ids.device)
    limit = stopping_criteria.max_length
    logits, decoder = prefill(model, input_ids, mask, _capacity(input_ids.shape[1], limit))
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = torch.zeros_like(input_ids[:, 0], dtype=torch.bool)
    step = None
    while True:
        scores = logits_processor(input_ids, logits.to(torch.float32, copy=True))
        if generation_config.do_sample:
            with _capturing:
                tokens = scores.softmax(-1).multinomial(1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        fed = tokens  # A finished sequence's logits do not count, and its padding may be no token.
        if pads:
            tokens = torch.where(finished, generation_config._pad_token_tensor, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        finished = finished | stopping_criteria(input_ids, None)
        outcome = _on_host_soon(torch.stack([tokens, finished]))
        if input_ids.shape[1] < limit:
            if input_ids.shape[1] > decoder.capacity:
                decoder.grow(_capacity(input_ids.shape[1], limit))
                step = None
            step = step or captured(decoder, fed)
            logits = step(fed)
        emitted, ended = outcome()
        if streamer is not None:
            streamer.put(emitted)
        if ended.all():
            break
    if streamer is not None:
        streamer.end()
    return input_ids

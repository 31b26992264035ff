"""A decoding step of the Llama family, as one run of Quantern's overlapping kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantern import _flags
from quantern._chain import run_step
from quantern._outputs import ACTIVATION_DTYPES
from quantern.attention import HEAD_WIDTHS, attention_step
from quantern.models.experts import is_silu
from quantern.models.hooks import has_hooks
from quantern.models.merging import GROUPS
from quantern.moe import route
from quantern.nn._experts import Experts
from quantern.nn._steps import AddStep, add_linear, add_prologue, call_now, feed
from quantern.options import Overlap
from quantern.scaled import linear

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")
# Others choose their frequencies by the length, on the host.
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


def obstacle(model: Any) -> str | None:
    """Why `Decoder` would not compute what the model does, if it would not."""
    family = type(model).__name__.removesuffix("ForCausalLM")
    if family not in _FAMILIES or not type(model).__module__.startswith("transformers.models."):
        return f"{type(model).__name__} is not of the Llama family"
    if model.model.rotary_emb.rope_type not in _FIXED_ROTATIONS:
        return f"its RoPE is {model.model.rotary_emb.rope_type}"
    if getattr(model.config, "sliding_window", None):
        return "it has a sliding window"
    if model.model.layers[0].self_attn.head_dim not in HEAD_WIDTHS:
        return f"its heads are {model.model.layers[0].self_attn.head_dim} wide"
    if model.dtype not in ACTIVATION_DTYPES:
        return f"it is in {model.dtype}"
    if model.config.hidden_size % 8 or model.config.intermediate_size % 8:
        return "its widths are no multiples of 8"
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        return "it is on several devices"
    for name, module in model.named_modules():
        if has_hooks(module) or _is_foreign(module):
            return f"{name or 'it'} has a transform, a hook or another library's code"
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            if not isinstance(layer.mlp.experts, Experts):
                return f"layer {index} has unquantized or looped experts"
        elif not is_silu(layer.mlp.act_fn):
            return f"layer {index} has another activation than SiLU"
    return None


def _is_foreign(module: torch.nn.Module) -> bool:
    """Such as an adapter, or another library's quantized layer."""
    own = type(module).__module__.startswith(("quantern.", "transformers.models."))
    plain = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.ModuleDict)
    return not (own or type(module) in plain or "activation" in type(module).__module__)


def _norm_of(x: Tensor, residual: Tensor | None, norm: Any) -> tuple[Any, ...]:
    return x, residual, norm.weight.detach(), norm.variance_epsilon, _flags.RMS_NORM


def _project(
    add: AddStep, norm: tuple[Any, ...], parent: Any, group: str
) -> tuple[Sequence[Tensor], Any]:
    """The outputs of a group of projections, merged or not, and the norm's sum."""
    if (merged := getattr(parent, group, None)) is not None:
        out, summed = feed(add, norm, merged.layer, norm[0].dtype)
        return out.split(merged.widths, -1), summed
    values, summed = add_prologue(add, norm)
    return [add_linear(add, getattr(parent, name), values) for name in GROUPS[group]], summed


def _attend(
    attention: Any, qkv: Sequence[Tensor], state: Sequence[Tensor], overlap: Overlap
) -> Tensor:
    """`state` is cos, sin, keys, values and lengths."""
    options: dict[str, Any] = {"softmax_scale": attention.scaling, "overlap": overlap}
    if hasattr(attention, "q_norm"):
        options |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
        options["eps"] = attention.q_norm.variance_epsilon
    arguments: list[Any] = [part.unflatten(-1, (-1, attention.head_dim)) for part in qkv]
    return attention_step(*arguments, *state, **options).flatten(1)


def _feed_forward(add: AddStep, norm: tuple[Any, ...], mlp: Any, overlap: Overlap) -> Any:
    """The output, and the norm's sum."""
    if not hasattr(mlp, "experts"):
        (gate, up), summed = _project(add, norm, mlp, "gate_up_proj")
        gated = gate, up, None, None, _flags.SILU_MUL
        return feed(add, gated, mlp.down_proj, gate.dtype)[0], summed
    (x, summed), router = add_prologue(add, norm), mlp.gate
    logits = linear(x, router.weight, overlap=overlap)
    routing = route(logits, router.top_k, renormalize=router.norm_topk_prob, overlap=overlap)
    return mlp.experts(x, *routing, overlap), summed


class Decoder:
    """It shares the model's weights, and has a cache of its own without padding."""

    def __init__(
        self, model: Any, cache: Iterable[tuple[Tensor, Tensor]], mask: Tensor, capacity: int
    ) -> None:
        """`cache` has each layer's keys and values [B, G, L, D]. `mask` [B, L] is 0 at padding."""
        self._base, self._head = model.model, model.lm_head
        self.lengths = mask.sum(1)
        self._reach(capacity)
        # The real tokens come first, in their order.
        order = mask.logical_not().argsort(dim=1, stable=True)[:, None, :, None]
        self._cache = [
            [self._with_room(part.gather(2, order.expand_as(part))) for part in pair]
            for pair in cache
        ]

    def _with_room(self, cached: Tensor) -> Tensor:
        sequences, heads, length, width = cached.shape
        larger = cached.new_empty(sequences, heads, self.capacity, width)
        larger[:, :, :length] = cached
        return larger

    def _reach(self, capacity: int) -> None:
        self.capacity = capacity
        positions = torch.arange(capacity, device=self.lengths.device)[None]
        angles = self._base.rotary_emb(self._base.norm.weight, positions)
        self._rotations = torch.cat(angles)  # [2, L, D]: cos and sin.

    def grow(self, capacity: int) -> None:
        self._reach(capacity)
        for pair in self._cache:
            pair[:] = map(self._with_room, pair)

    def step(self, tokens: Tensor, overlap: Overlap = Overlap.NONE) -> Tensor:
        """The logits after one more token for each sequence.

        Only in a capture is no foreign kernel sure to come between these, so that they may overlap.
        """

        def overlapping(op: Any, results: int, *arguments: Any) -> Sequence[Tensor]:
            return run_step(op, *arguments[:-1], arguments[-1] | _flags.of_overlap(overlap))

        x = residual = self._base.embed_tokens(tokens)
        cos, sin = self._rotations[:, self.lengths]
        for index, (layer, cache) in enumerate(zip(self._base.layers, self._cache, strict=True)):
            # The first and the last kernels have torch's for neighbours.
            norm = _norm_of(x, residual if index else None, layer.input_layernorm)
            qkv, summed = _project(
                overlapping if index else call_now, norm, layer.self_attn, "qkv_proj"
            )
            x = _attend(layer.self_attn, qkv, (cos, sin, *cache, self.lengths), overlap)
            x = add_linear(overlapping, layer.self_attn.o_proj, x)
            norm = _norm_of(x, summed if index else residual, layer.post_attention_layernorm)
            x, residual = _feed_forward(overlapping, norm, layer.mlp, overlap)
        logits: Tensor = feed(
            call_now, _norm_of(x, residual, self._base.norm), self._head, x.dtype
        )[0]
        self.lengths += 1
        return logits

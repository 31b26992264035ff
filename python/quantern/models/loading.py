"""`from_pretrained` and `quantize`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from quantern._outputs import ACTIVATION_DTYPES
from quantern.models.building import naming, plain_linear, replace_modules
from quantern.models.experts import linear_shapes, unstacked
from quantern.models.generation import FastDecoding
from quantern.models.names import join
from quantern.models.quantizer import Quantizer, Request
from quantern.models.reading import shape_error
from quantern.models.recipe import Config, read_recipe
from quantern.models.rounding import check_scheme, plan_rounding
from quantern.models.subclassing import mix_in

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def take_quantization_config(config: Any) -> Config | None:
    """Removes it, from the top or from the text model, so that transformers leaves it to us."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    return found[0] or found[1] or None


def model_class(config: Any) -> Any:
    """The one that the config names, or else an Auto class, which may run remote code if asked."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    )
    return transformers.AutoModelForCausalLM if generates else transformers.AutoModel


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    *,
    skip: Sequence[str] = (),
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    fast_decoding: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load a transformers model, with its quantized linears and experts on Quantern's layers.

    Args:
        scheme, skip: As for `quantize`, to round an unquantized checkpoint while it loads.
        device: By default the GPU, if there is one.
        dtype: Of the activations; by default the checkpoint's, or bfloat16 in place of float32.
        fast_decoding: Have `generate` decode in a CUDA graph, with fused and overlapping kernels.
        options: For transformers, such as `revision` or `attn_implementation`.
    """
    for name, instead in _OWN_OPTIONS.items():
        if name in options:
            raise ValueError(f"{name} is given, expected {instead}")
    if scheme is not None:
        check_scheme(scheme)
    elif skip:
        raise ValueError(f"skip is {skip!r}, expected a scheme with it")
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    hub["trust_remote_code"] = trust_remote_code
    config, options = AutoConfig.from_pretrained(
        name_or_folder, return_unused_kwargs=True, **hub, **options
    )
    options.pop("name_or_path", None)
    options.setdefault("use_kernels", False)  # Those are remote code too.
    stored = take_quantization_config(config)
    if stored and scheme:
        raise ValueError(f"scheme is {scheme!r}, expected none for a checkpoint that is quantized")
    if stored:
        read_recipe(stored)  # Refuses a scheme that we lack before anything is downloaded.
    model, report = model_class(config).from_pretrained(
        name_or_folder,
        config=config,
        quantization_config=Request(stored, scheme, skip),
        device_map={"": device or ("cuda" if torch.cuda.is_available() else "cpu")},
        dtype=_activation_dtype(dtype, config, bool(stored or scheme)),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused by name.
        **hub,
        **options,
    )
    for name, found, expected in report["mismatched_keys"]:
        raise shape_error(name, found, expected)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name_or_folder} lacks {len(missing)} tensors, such as {missing[0]}")
    if fast_decoding and model.can_generate():
        mix_in(model, FastDecoding)
    return model


_OWN_OPTIONS = {
    "device_map": "`device`: a model runs on one",
    "torch_dtype": "`dtype`",
    "quantization_config": "`scheme`",
}


def _activation_dtype(given: torch.dtype | str | None, config: Any, quantized: bool) -> Any:
    if given in (None, "auto"):
        own = config.dtype or config.get_text_config().dtype
        return own if own in ACTIVATION_DTYPES or (own and not quantized) else torch.bfloat16
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if quantized and dtype not in ACTIVATION_DTYPES:
        raise ValueError(f"dtype is {given}, expected torch.bfloat16 or torch.float16")
    return dtype


def quantize(
    model: Any, scheme: str, *, skip: Sequence[str] = (), fast_decoding: bool = False
) -> Any:
    """Round a BF16 or FP16 model's linears and experts to the nearest codes, in place. Return it.

    The output embeddings, routers and tied weights stay as they are.

    Args:
        scheme: `fp8-block`, `fp8-dynamic`, `int8`, `w8a16` or `w4a16`.
        skip: More to leave: whole dotted segments of names, or `re:` patterns.
        fast_decoding: As for `from_pretrained`.
    """
    if getattr(model, "is_quantized", False):
        raise ValueError("the model is quantized already, expected one in BF16 or FP16")
    chosen, config = plan_rounding(model, scheme, skip)
    for name in chosen:
        _check_weights(model.get_submodule(name), name)
    recipe, schemes = read_recipe(config), {}

    def linears_of(name: str, module: Any) -> list[Any]:
        linears = {name: module}
        if not isinstance(module, torch.nn.Linear):
            weights = {own: tensor for own, _, tensor in unstacked(dict(module.named_parameters()))}
            linears = {join(name, own): plain_linear(weights[own]) for own in linear_shapes(module)}
        schemes.update(dict.fromkeys(linears, recipe([name])))
        with naming(name):
            return [schemes[own].round(linear) for own, linear in linears.items()]

    replace_modules(model, chosen, linears_of, "Quantizing")
    if isinstance(model, PreTrainedModel):
        Quantizer(Request(config)).adopt(model, schemes)
        if fast_decoding and model.can_generate():
            mix_in(model, FastDecoding)
    return model


def _check_weights(module: torch.nn.Module, prefix: str) -> None:
    """Beforehand, since a model that is half converted cannot be put back."""
    for name, weight in module.named_parameters(prefix):
        if weight.dtype not in ACTIVATION_DTYPES:
            raise ValueError(f"{name} has dtype {weight.dtype}, expected bfloat16 or float16")
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device, expected a model that is loaded whole")
        if not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"{name} has NaN or an infinity, expected finite values")

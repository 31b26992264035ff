"""Reads a checkpoint's `quantization_config`.

Its skip lists are not read: they come in many spellings, and a module's stored tensors already tell
whether it is quantized.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from quantern._outputs import BLOCK, WHOLE
from quantern.models.names import matches, target_rank
from quantern.models.schemes import BlockFp8, Scaled, Scheme, WeightOnly
from quantern.weight_only.layouts import Awq, CompressedTensors, Fp8Block, Fp8Channel, Gptq
from quantern.weight_only.packed import FP8

Config = Mapping[str, Any]
# Takes a linear's names, in the checkpoint and in the model.
Recipe = Callable[[Sequence[str]], Scheme]


def field(config: Config, name: str, *allowed: Any, default: Any = None) -> Any:
    """A value that must be among `allowed`. Null counts as absent, and case does not count."""
    value = default if config.get(name) is None else config[name]
    plain = value.lower() if isinstance(value, str) else value
    if plain not in allowed:
        expected = " or ".join(map(repr, allowed))
        raise ValueError(f"quantization_config has {name} {value!r}, expected {expected}")
    return plain


def read_recipe(config: Config) -> Recipe:
    return _READERS[field(config, "quant_method", *_READERS)](config)


def _fp8(config: Config) -> Recipe:
    field(config, "fmt", "e4m3", default="e4m3")
    scheme: Scheme
    if config.get("weight_block_size") is None:
        inputs = field(config, "activation_scheme", "dynamic", "static", default="dynamic")
        scheme = Scaled(FP8, inputs == "static", one_weight_scale=True)
    else:
        field(config, "weight_block_size", [BLOCK, BLOCK], (BLOCK, BLOCK))
        field(config, "activation_scheme", "dynamic", default="dynamic")
        scheme = BlockFp8(field(config, "scale_fmt", "float", "ue8m0", default="float") == "ue8m0")
    return lambda names: scheme


def _awq(config: Config) -> Recipe:
    field(config, "bits", 4, default=config.get("w_bit", 4))
    field(config, "zero_point", True, default=True)
    for name in ("version", "format", "checkpoint_format"):
        field(config, name, "gemm", default="gemm")
    scheme = WeightOnly(Awq(config.get("group_size", config.get("q_group_size", 128))))
    return lambda names: scheme


def _gptq(config: Config) -> Recipe:
    stored = field(
        config, "checkpoint_format", "gptq", "gptq_v2", default=config.get("format", "gptq")
    )

    def scheme_of(settings: Config) -> Scheme:
        bits, version = field(settings, "bits", 4, 8), 2 if stored == "gptq_v2" else 1
        return WeightOnly(Gptq(bits, settings.get("group_size", 128), version))

    usual = scheme_of(config)
    overrides = {
        pattern.removeprefix("+:"): scheme_of({**config, **changes})
        for pattern, changes in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    }
    return lambda names: next(
        (scheme for pattern, scheme in overrides.items() if matches(pattern, names[0])), usual
    )


def _compressed_tensors(config: Config) -> Recipe:
    field(config.get("sparsity_config") or {}, "format", "dense", default="dense")
    groups = [
        (group.get("targets") or (), _group_scheme({"format": config.get("format"), **_set(group)}))
        for group in (config.get("config_groups") or {}).values()
    ]

    def choose(names: Sequence[str]) -> Scheme:
        ranks = [target_rank(targets, names) for targets, _ in groups]
        if not any(ranks):
            raise ValueError("it is stored quantized, expected a config group that targets it")
        return groups[ranks.index(max(ranks))][1]

    return choose


def _set(config: Config) -> Config:
    return {name: value for name, value in config.items() if value is not None}


def _group_scheme(group: Config) -> Scheme:
    field(group, "output_activations", None)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    is_float = field(weights, "type", "int", "float", default="int") == "float"
    if not is_float and not inputs:
        field(group, "format", "pack-quantized")
        in_groups = field(weights, "strategy", "group", "channel") == "group"
        size = weights.get("group_size", 0) if in_groups else WHOLE
        symmetric = field(weights, "symmetric", True, False, default=True)
        return WeightOnly(CompressedTensors(field(weights, "num_bits", 4, 8), size, symmetric))

    field(group, "format", "float-quantized", "int-quantized", "naive-quantized")
    field(weights, "num_bits", 8)
    field(weights, "symmetric", True, default=True)
    strategy = field(weights, "strategy", "channel", "tensor", *["block"] * is_float)
    if inputs:
        field(inputs, "num_bits", 8)
        field(inputs, "type", "float" if is_float else "int", default="int")
        field(inputs, "symmetric", True, *[False] * (not is_float), default=True)
    if strategy == "block":
        field(weights, "block_structure", [BLOCK, BLOCK])
        if not inputs:
            return WeightOnly(Fp8Block(), block_scale_name="weight_scale")
        field(inputs, "dynamic", True)
        field(inputs, "group_size", BLOCK)
        return BlockFp8(block_scale_name="weight_scale")
    if not inputs:
        return WeightOnly(Fp8Channel(), one_weight_scale=strategy == "tensor")
    static = not field(inputs, "dynamic", True, False, default=False)
    field(inputs, "strategy", "tensor" if static else "token")
    return Scaled(
        FP8 if is_float else torch.int8,
        static,
        inputs.get("symmetric") is False,
        one_weight_scale=strategy == "tensor",
    )


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}

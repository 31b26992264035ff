"""The cases of one model: its linears, merged as loading merges them, and its experts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig

from quantern.bench.cases import Case
from quantern.models.experts import is_experts
from quantern.models.loading import model_class, take_quantization_config
from quantern.models.merging import GROUPS
from quantern.models.recipe import read_recipe
from quantern.models.rounding import plan_rounding
from quantern.models.schemes import BlockFp8, Scaled, Scheme, WeightOnly
from quantern.weight_only.layouts import Fp8Block, Fp8Channel

_EXPERT_FAMILIES = {"block_linear": "moe", "fp8_linear": "moe_channel", "w4a16": "moe_w4a16"}


def _family(scheme: Scheme) -> str:
    if isinstance(scheme, BlockFp8):
        return "block_linear"
    if isinstance(scheme, Scaled):
        fp8 = "fp8_static_linear" if scheme.static else "fp8_linear"
        return "int8_linear" if scheme.code_dtype == torch.int8 else fp8
    assert isinstance(scheme, WeightOnly)
    of_fp8: dict[type, str] = {Fp8Block: "fp8a16_block", Fp8Channel: "fp8a16_channel"}
    return of_fp8.get(type(scheme.layout), f"w{getattr(scheme.layout, 'bits', 4)}a16")


def _merged(model: Any, names: list[str]) -> Iterator[tuple[str, int]]:
    """Each linear that would be left, with its outputs."""
    left = dict.fromkeys(names)
    for name in names:
        parent, _, own = name.rpartition(".")
        groups = (
            [f"{parent}.{part}" for part in parts] for parts in GROUPS.values() if own == parts[0]
        )
        group = next((group for group in groups if all(part in left for part in group)), [name])
        if name in left:
            yield name, sum(model.get_submodule(part).out_features for part in group)
        for part in group:
            left.pop(part, None)


def model_cases(
    name: str, scheme: str | None, tokens: list[int], trust_remote_code: bool
) -> list[Case]:
    """From the config alone. By default in the model's own scheme, or else in block FP8."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    stored, kind = take_quantization_config(config), model_class(config)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
        else:
            model = kind(config)
    names, rounded = plan_rounding(model, scheme or "fp8-block", ())
    recipe = read_recipe(stored if stored and not scheme else rounded)

    def family_of(module: str) -> str:
        try:
            return _family(recipe([module]))
        except ValueError:  # No config group targets it.
            return "bf16_gemm"

    stacks = {name: module for name in names if is_experts(module := model.get_submodule(name))}
    cases = [
        Case(family_of(name), (outputs, model.get_submodule(name).in_features))
        for name, outputs in _merged(model, [name for name in names if name not in stacks])
    ]
    for stack, module in stacks.items():
        count, hidden, intermediate = module.down_proj.shape
        family = family_of(f"{stack}.0.down_proj")
        if family in _EXPERT_FAMILIES:
            routing = count, config.get_text_config().num_experts_per_tok
            cases.append(Case(_EXPERT_FAMILIES[family], (hidden, intermediate, *routing)))
        else:
            cases += [Case(family, (intermediate, hidden)), Case(family, (hidden, intermediate))]
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        cases.append(Case("bf16_gemm", (head.out_features, head.in_features)))
    return [
        dataclasses.replace(case, shape=(count, *case.shape))
        for count in tokens
        for case in dict.fromkeys(cases)
    ]

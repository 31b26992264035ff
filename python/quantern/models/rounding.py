"""Round-to-nearest schemes: which modules they take, and the `quantization_config` they write."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from quantern._outputs import BLOCK
from quantern.models.experts import is_experts, is_stack_of_weights
from quantern.models.names import is_skipped
from quantern.nn._stored import K_STEP

SCHEMES = ("fp8-block", "fp8-dynamic", "int8", "w8a16", "w4a16")
_SMALLEST_GROUP = 32


def check_scheme(scheme: str) -> None:
    if scheme not in SCHEMES:
        raise ValueError(f"scheme is {scheme!r}, expected one of {', '.join(SCHEMES)}")


def plan_rounding(
    model: torch.nn.Module, scheme: str, skip: Iterable[str]
) -> tuple[list[str], dict[str, Any]]:
    """The names of the linears and experts to quantize, and the config of the result."""
    check_scheme(scheme)
    skip = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules())
    for entry in skip:
        if not any(is_skipped(entry, name) for name in modules):
            raise ValueError(f"skip has {entry!r}, expected names of the model's modules")
    for in_fp32 in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        skip += getattr(model, in_fp32, None) or ()
    step = _SMALLEST_GROUP if scheme == "w4a16" else K_STEP
    kept = dict.fromkeys(_sensitive(model))
    chosen = []
    for name, module in modules.items():
        if type(module) is torch.nn.Linear or is_experts(module):
            skipped = name in kept or any(is_skipped(entry, name) for entry in skip)
            if name and not skipped and not any(width % step for width in _widths(module)):
                chosen.append(name)
                continue
        elif is_stack_of_weights(module):
            warnings.warn(f"{name} stays unquantized: its experts are not SwiGLU's", stacklevel=3)
        elif not isinstance(module, torch.nn.Linear):
            continue
        kept[name] = None
    if not chosen:
        raise ValueError(
            f"the model has nothing to quantize, expected a torch.nn.Linear or experts in it with a"
            f" multiple of {step} inputs"
        )
    group_size = math.gcd(BLOCK, *(width for name in chosen for width in _widths(modules[name])))
    # Other loaders know experts as linears, below the name of their stack.
    ignored = [f"re:{name}\\..*" if _below(modules[name], scheme) else name for name in kept]
    return chosen, _config(scheme, group_size, ignored)


def _below(module: torch.nn.Module, scheme: str) -> bool:
    return is_stack_of_weights(module) and scheme != "fp8-block"


def _widths(module: torch.nn.Module) -> Iterator[int]:
    return (weight.shape[-1] for weight in module.parameters() if weight.dim() > 1)


def _sensitive(model: torch.nn.Module) -> Iterator[str]:
    """The output embeddings, linears whose weights are tied, and routers."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = {name.rpartition(".")[0] for name in (*ties, *ties.values())}
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    routed = {name.rpartition(".")[0] for name, _ in model.named_modules() if _is_routed(name)}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is None or weight.dim() != 2 or isinstance(module, torch.nn.Embedding):
            continue
        if module is head or name in tied or uses[id(weight)] > 1 or _block_of(name) in routed:
            yield name


def _block_of(linear: str) -> str:
    """Its parent, or the module above if that parent only wraps a router."""
    parent = linear.rpartition(".")[0]
    above, _, own = parent.rpartition(".")
    return above if own in ("gate", "router") else parent


def _is_routed(name: str) -> bool:
    return name.rpartition(".")[2] == "experts"


def _config(scheme: str, group_size: int, ignored: list[str]) -> dict[str, Any]:
    if scheme == "fp8-block":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": ignored,
        }
    kind = "float" if scheme == "fp8-dynamic" else "int"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "channel"}
    inputs: dict[str, Any] | None = weights | {"strategy": "token", "dynamic": True}
    stored = f"{kind}-quantized"
    if scheme in ("w8a16", "w4a16"):
        inputs, stored = None, "pack-quantized"
    if scheme == "w4a16":
        weights |= {"num_bits": 4, "strategy": "group", "group_size": group_size}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": stored,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": stored}},
        "ignore": ignored,
    }

"""Reads the modules that transformers cannot: those that are quantized or transformed, or to be."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from quantern.models.building import naming, plain_linear, replace_modules
from quantern.models.checkpoint import Checkpoint
from quantern.models.experts import is_experts, linear_shapes
from quantern.models.names import join
from quantern.models.recipe import Config, read_recipe
from quantern.models.schemes import Scheme, Tensors
from quantern.models.transforms import Transforms

_CACHE_SCALES = re.compile(r"[qkv]_(scale|zero_point)")


def shape_error(name: str, found: Iterable[int], expected: Iterable[int]) -> ValueError:
    return ValueError(f"{name} has shape {list(found)}, expected {list(expected)} for this config")


class Reader:
    """Takes those modules' weights out of a model on the meta device, and later fills them in."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        config: Config | None,
        to_round: Iterable[str],
    ) -> None:
        self.schemes: dict[str, Scheme] = {}
        self._checkpoint = checkpoint
        self._recipe = read_recipe(config) if config else None
        self._transforms = Transforms(config or {})
        self._to_round = set(to_round)
        self._shapes: dict[str, tuple[int, int]] = {}
        self.claimed = [
            name for name, module in model.named_modules() if self._claims(name, module)
        ]
        self._refuse_what_nothing_reads(model)
        self._refuse_rearranged(model)
        self.carried = self._read_carried()
        for name in self.claimed:
            _withhold(model, name)
        self._expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._hide_from_report(model)

    def _names(self, module: str) -> list[str]:
        return [self._checkpoint.stored_name(module), module]

    def _claims(self, name: str, module: Any) -> bool:
        if not name:
            return False
        if type(module) is not torch.nn.Linear and not is_experts(module):
            if self._transforms.take(self._names(name), type(module).__name__):
                raise ValueError(f"{name} has an online transform, expected those on linears only")
            return False
        shapes = {join(name, linear): shape for linear, shape in linear_shapes(module).items()}
        self._shapes |= shapes
        quantized = any(map(self._checkpoint.quantized_key, {name, *shapes}))
        if quantized and (self._recipe is None or self._to_round):
            raise ValueError(f"{name} is stored quantized, but there is no quantization_config")
        transformed = any(self._transforms.take(self._names(linear)) for linear in shapes)
        return quantized or transformed or name in self._to_round

    def _refuse_what_nothing_reads(self, model: Any) -> None:
        """transformers would cast such codes, and drop their scales."""
        modules = dict(model.named_modules())
        claimed = set(self.claimed)
        for name in self._checkpoint.modules():
            owner = name if name in modules else re.sub(r"\.\d+\.\w+$", "", name)
            is_stray = owner in modules and not isinstance(modules[owner], torch.nn.ModuleList)
            key = self._checkpoint.quantized_key(name) if is_stray else None
            if key and name not in claimed and name not in self._shapes:
                raise ValueError(
                    f"{key} is of a quantized {type(modules[owner]).__name__}, expected only"
                    " linears and SwiGLU experts to be quantized"
                )

    def _refuse_rearranged(self, model: Any) -> None:
        """We would read these as they lie, and transformers would take codes for values."""
        others = {name for name, module in model.named_modules() if not is_experts(module)}
        for name, target in self._checkpoint.rearranged.items():
            if target not in others:
                continue
            cause = f"transformers splits or rearranges {self._checkpoint.stored_name(name)}"
            if self._checkpoint.quantized_key(name):
                raise ValueError(f"{cause}, expected quantized linears as the model has them")
            if target in self.claimed:
                raise ValueError(f"{cause}; load the model with it, then call quantern.quantize")

    def _read_carried(self) -> Tensors:
        """The scales of an 8-bit cache and the transforms' matrices, which a save writes again."""
        carried: Tensors = {}
        for module in self._checkpoint.modules():
            names = self._checkpoint.keys_of(module)
            is_transform = module.rpartition(".")[2] in self._transforms.module_names
            if is_transform or all(map(_CACHE_SCALES.fullmatch, names)):
                carried |= {join(module, n): t for n, t in self._checkpoint.read(module).items()}
        return carried

    def _hide_from_report(self, model: Any) -> None:
        names = [*(f"{name}." for name in self.claimed), *self.carried]
        stored = [f"{self._checkpoint.stored_name(name)}." for name in self.claimed]
        pattern = f"^(?:{'|'.join(map(re.escape, {*names, *stored}))})"
        if names:
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, pattern}

    def fill(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        for name, tensor in model.state_dict().items():
            # With a quantizer, transformers 5.17 does not check this.
            if tensor.shape != self._expected[name]:
                raise shape_error(name, tensor.shape, self._expected[name])

        def linears_of(name: str, module: Any) -> list[Any]:
            stacked = {}
            if not isinstance(module, torch.nn.Linear):
                with naming(name):
                    stacked = self._checkpoint.read_stacked(name, module.down_proj.shape[1], device)
            layers = []
            for linear in linear_shapes(module):
                own = join(name, linear)
                with naming(self._checkpoint.stored_name(own)):
                    tensors = stacked.pop(linear, None) or self._checkpoint.read(own, device)
                    _fit_bias(tensors, getattr(module, "bias", None) is not None, dtype)
                    layer = self._layer(own, name, tensors, dtype)
                    self._transforms.attach(
                        layer, self._names(own), self._checkpoint, self._shapes, device
                    )
                layers.append(layer)
            return layers

        replace_modules(model, self.claimed, linears_of, "Loading quantized layers")

    def _layer(self, name: str, module: str, tensors: Tensors, dtype: torch.dtype) -> Any:
        if not tensors.keys() - {"bias"}:
            raise ValueError("its weight is missing")
        quantized = self._checkpoint.quantized_key(name) or self._checkpoint.quantized_key(module)
        layer: Any
        if self._recipe and (quantized or module in self._to_round):
            scheme = self.schemes[name] = self._recipe(self._names(name))
            layer = scheme.load(tensors) if quantized else scheme.round(_plain(tensors, dtype))
        else:
            layer = _plain(tensors, dtype)
        shape = (layer.out_features, layer.in_features)
        if shape != self._shapes[name]:
            raise shape_error("its weight", shape, self._shapes[name])
        return layer


def _plain(tensors: Tensors, dtype: torch.dtype) -> torch.nn.Linear:
    if tensors.keys() - {"bias"} != {"weight"} or tensors["weight"].dim() != 2:
        raise ValueError(f"it has {', '.join(tensors)}, expected a weight of 2 dimensions")
    return plain_linear(tensors["weight"].to(dtype), tensors.get("bias"))


def _fit_bias(tensors: Tensors, wanted: bool, dtype: torch.dtype) -> None:
    """Some packers store zeros for a linear that has none."""
    bias = tensors.pop("bias", None)
    if wanted and bias is None:
        raise ValueError("bias is missing")
    if bias is not None and wanted:
        tensors["bias"] = bias.to(dtype)
    elif bias is not None and bias.any():
        raise ValueError("bias is given, expected none, or zeros, for this config")


def _withhold(model: Any, name: str) -> None:
    """Its parameters become plain meta tensors, which transformers neither loads nor allocates."""
    module = model.get_submodule(name)
    for own, parameter in list(module.named_parameters()):
        delattr(module, own)
        setattr(module, own, parameter.detach())
        model.all_tied_weights_keys.pop(join(name, own), None)

"""Quantern behind transformers' quantizer interface."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantern.models.activation_scales import add_activation_scales
from quantern.models.checkpoint import Checkpoint
from quantern.models.experts import LoopedExperts
from quantern.models.reading import Reader
from quantern.models.recipe import Config
from quantern.models.rounding import plan_rounding
from quantern.models.saving import WholeSave, stored_state
from quantern.models.schemes import Scheme, Tensors
from quantern.models.subclassing import mix_in

METHOD = "quantern"


@register_quantization_config(METHOD)
class Request(QuantizationConfigMixin):
    """A checkpoint's own config, or a scheme to round to. It lasts only while the model loads."""

    def __init__(
        self, stored: Config | None = None, scheme: str | None = None, skip: Sequence[str] = ()
    ) -> None:
        self.quant_method: Any = METHOD
        self.stored = stored
        self.scheme = scheme
        self.skip = skip


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: Request

    def __init__(self, quantization_config: Request, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.schemes: dict[str, Scheme] = {}
        self._carried: Tensors = {}
        self._is_looped = False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        request = self.quantization_config
        to_round: list[str] = []
        if request.scheme:
            to_round, request.stored = plan_rounding(model, request.scheme, request.skip)
        checkpoint = Checkpoint(options["checkpoint_files"], model)
        add_activation_scales(model, checkpoint)
        self._reader = Reader(model, checkpoint, request.stored, to_round)
        self._device = torch.device(options["device_map"][""])

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        reader = vars(self).pop("_reader")  # It holds the files open.
        reader.fill(model, self._device, model.config.dtype)
        if self.quantization_config.stored is None:
            self.remove_quantization_config(model)
        else:
            self._carried = reader.carried
            self.adopt(model, reader.schemes)
        return model

    def adopt(self, model: Any, schemes: dict[str, Scheme]) -> None:
        """Has a model whose layers are in place save as a standard checkpoint."""
        self.schemes = schemes
        self._is_looped = any(isinstance(module, LoopedExperts) for module in model.modules())
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, METHOD
        model.config.quantization_config = self.quantization_config.stored
        mix_in(model, WholeSave)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Tensors, dict[str, str]]:
        return stored_state(model, self.schemes) | self._carried, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return not self._is_looped

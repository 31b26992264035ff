"""What `--quantization quantern` names. It is imported by any vLLM, so it uses little of it."""

from importlib import metadata
from typing import Any

from packaging.version import Version
from vllm.logger import init_logger
from vllm.model_executor.layers import quantization
from vllm.platforms import current_platform

from quantern.vllm_plugin import NAME

OLDEST, NEWEST = (0, 26), (0, 36)
# As checkpoints name them, and as vLLM renames them.
_METHODS = {"fp8", "compressed-tensors", "awq", "gptq", "auto_awq", "auto_gptq"}
_EXPECTED = "expected an FP8, compressed-tensors, AWQ or GPTQ checkpoint"

logger = init_logger("vllm.quantern")


def check_version(version: str) -> None:
    if not OLDEST <= Version(version).release[:2] <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise ValueError(
            f"vLLM's version is {version}, expected {oldest} to {newest} for Quantern"
            f" {metadata.version('quantern')}. Install 'vllm=={newest}.*', or leave out"
            f" --quantization {NAME}"
        )


def _runs_here() -> bool:
    if current_platform.is_cuda():
        return bool(current_platform.is_device_capability(90))
    # vLLM's own CPU platform has faster kernels than our CPU backend.
    return bool(current_platform.is_out_of_tree() and current_platform.device_type == "cpu")


def _vllms_choice(stored: dict[str, Any], hf_config: Any) -> str:
    """A model may need a method of its own although its checkpoint says fp8."""
    others = (name for name in quantization.QUANTIZATION_METHODS if name != NAME)
    claims = {
        config.override_quantization_method(stored, None, hf_config=hf_config)
        for config in map(quantization.get_quantization_config, others)
    }
    methods: set[str] = claims - {None} or {stored["quant_method"]}
    if foreign := methods - _METHODS:
        raise ValueError(f"the model's quantization is {min(foreign)!r}, {_EXPECTED} for Quantern")
    return min(methods)


class QuanternConfig(quantization.QuantizationConfig):
    """Never an instance: a checkpoint gets a subclass of vLLM's config for its format."""

    def __new__(cls) -> "QuanternConfig":
        raise ValueError(f"the model is not quantized, {_EXPECTED} for Quantern")

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        check_version(metadata.version("vllm"))
        method = _vllms_choice(hf_quant_cfg, hf_config)
        if _runs_here():
            return NAME
        logger.info("Quantern leaves everything to vLLM, since the device is not a Hopper GPU.")
        return method

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        from quantern.vllm_plugin.configs import CONFIGS

        return CONFIGS[config["quant_method"].lower()].from_config(config)

"""The vLLM plugin: `vllm serve MODEL --quantization quantern`. See docs/vllm.md."""

NAME = "quantern"


def register() -> None:
    """vLLM calls this in each of its processes. It adds a name, and nothing else."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from quantern.vllm_plugin.opt_in import QuanternConfig

    register_quantization_config(NAME)(QuanternConfig)

"""The least that vLLM needs to build and run a model on the CPU."""

import torch
import torch.nn.functional as F
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

_LIBRARIES = []
# vLLM's passes look for these CUDA ops in a graph, where they never are on the CPU.
_NAMED_BY_PASSES = [
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_quant",
]


def _top_k(weights, ids, _, logits, renormalize, *options):
    best = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(F.normalize(best.values, 1) if renormalize else best.values)
    ids.copy_(best.indices)


def _awq_values(qweight, scales, qzeros, *options):
    def unpacked(words):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32)
        return (words[..., None] >> shifts & 15).flatten(1)

    groups = torch.arange(len(qweight)) // (len(qweight) // len(scales))
    return (unpacked(qweight) - unpacked(qzeros)[groups]) * scales[groups]


def _awq_gemm(x, qweight, scales, qzeros, _):
    return x @ _awq_values(qweight, scales, qzeros)


class TestPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        """Plain torch for the CUDA kernels that vLLM's router and its own AWQ method call."""
        if _LIBRARIES:
            return
        routing = "Tensor(a!) w, Tensor(b!) ids, Tensor places, Tensor logits, bool renormalize"
        awq = "Tensor qweight, Tensor scales, Tensor qzeros, SymInt splits"
        for space, schema, function in (
            ("_moe_C", f"topk_softmax({routing}, Tensor? bias, Tensor? pad=None) -> ()", _top_k),
            ("_C", f"awq_dequantize({awq}, int x, int y) -> Tensor", _awq_values),
            ("_C", f"awq_gemm(Tensor x, {awq}) -> Tensor", _awq_gemm),
        ):
            _LIBRARIES.append(library := torch.library.Library(space, "FRAGMENT"))
            library.impl(library.define(schema), function, "CPU")
        for name in _NAMED_BY_PASSES:
            library.define(f"{name}() -> ()")

    @classmethod
    def get_device_capability(cls, device_id=0):
        return None

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if selected_backend is None:
            return "cpu_attention.Backend"
        options = attn_selector_config._asdict()
        hopper = DeviceCapability(9, 0)
        assert not selected_backend.get_class().validate_configuration(
            device_capability=hopper, **options
        )
        return selected_backend.get_path()

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.v1.attention.backends.mla.prefill import registry

        backend = registry.MLAPrefillBackendEnum.FLASH_ATTN
        registry.register_mla_prefill_backend(backend, "cpu_attention.NoMlaPrefill")

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.compile_sizes = []
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # They make CUDA ops.

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

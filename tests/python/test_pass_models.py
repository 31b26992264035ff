"""The pass on tiny models of transformers, whose decoder linears are quantized."""

import re

import pytest
import torch
import transformers

from pass_tools import Compiled
from quantern.nn import Fp8BlockLinear

LAYERS = 2
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    text = SIZES | {"head_dim": 64, "rope_parameters": rope}
    return transformers.Qwen3VLConfig(text_config=text, vision_config=vision)


# With the fusions in each layer, beyond one gate and two norms.
MODELS = {
    "llama": (lambda: transformers.LlamaConfig(**SIZES), 0),
    "qwen3": (lambda: transformers.Qwen3Config(**SIZES, head_dim=64), 0),
    "qwen3-vl": (qwen3_vl, 0),
    "gemma": (lambda: transformers.GemmaConfig(**SIZES, head_dim=64), 0),
    "deepseek-v3": (
        lambda: transformers.DeepseekV3Config(**SIZES, q_lora_rank=128, kv_lora_rank=64),
        2,
    ),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_layer_is_fused_and_chained(device, name):
    config, more_norms = MODELS[name]
    model = transformers.AutoModel.from_config(config(), dtype=torch.bfloat16).to(device).eval()
    for path, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and "layers." in path:
            model.set_submodule(path, Fp8BlockLinear.from_linear(module))

    def run(tokens):
        return model(tokens, use_cache=False).last_hidden_state

    compiled = Compiled(run, dynamic=True)
    for length in (5, 3, 7, 83):
        tokens = torch.randint(1, 64, (1, length), device=device)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            out, expected = compiled(tokens).float(), run(tokens).float()
        assert (out - expected).norm() < 0.05 * expected.norm()

    fused = [op for op in compiled.fused if op.endswith("+quantize")]
    assert len(fused) == LAYERS * (3 + more_norms)
    assert fused.count("add+norm+quantize") == 2 * LAYERS - 1
    assert any(re.match(r"[\w.]*layers\.1\.mlp: ", line) for line in compiled.report.fused)
    # One call before the first attention, and one after each.
    assert compiled.chained.count("chain") == LAYERS + 1
    assert not {"gemm", "linear"} & set(compiled.chained)

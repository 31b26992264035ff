"""Quantizes SmolLM2-135M-Instruct with an outside tool, and prints that tool's own perplexity.

    python bench/outside_tools.py SCHEME FOLDER
    quantern check FOLDER --text FOLDER/text.txt --dtype bfloat16

The tools pin different versions of transformers, so each needs an environment of its own. On two
cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2. The text is the Python language reference, from the
standard library: its start is scored, and its end calibrates.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 64  # The model's width of 576 is no multiple of 128.
WINDOW = 512
SCORED_CHARACTERS = 32_000
CALIBRATION_WINDOWS = 8


def with_llmcompressor(scheme: str, samples: list[list[int]], folder: Path) -> Any:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme.upper().replace("-", "_"), ["Linear"])
    if group.weights.group_size:
        group.weights.group_size = GROUP_SIZE
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    oneshot(model, recipe=QuantizationModifier(config_groups={"all": group}, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    return AutoModelForCausalLM.from_pretrained(folder)


def with_gptqmodel(scheme: str, samples: list[list[int]], folder: Path) -> Any:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP_SIZE, desc_act=scheme == "gptq-act-order")
    model = GPTQModel.load(MODEL, config)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(folder))
    return GPTQModel.load(str(folder), backend=BACKEND.TORCH).model


def with_autoawq(scheme: str, samples: list[list[int]], folder: Path) -> Any:
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(MODEL, torch_dtype=torch.float32)
    config = {"w_bit": 4, "q_group_size": GROUP_SIZE, "zero_point": True, "version": "GEMM"}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    options = {"calib_data": samples[:2], "max_calib_seq_len": WINDOW, "apply_clip": False}
    # Its search keeps the original weights by `cpu()`, which on the CPU copies nothing.
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu", copy=True)):
        model.quantize(tokenizer, config, **options)
    model.model.half()
    model.save_quantized(str(folder))
    return dequantized_by_autoawq(model.model)


def dequantized_by_autoawq(model: Any) -> Any:
    """In BF16. Its own layers multiply in FP16, which on a CPU is too slow for the whole text."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, layer in list(model.named_modules()):
        if isinstance(layer, WQLinear_GEMM):
            values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP_SIZE)
            linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            linear.weight.data = values.T.contiguous()
            model.set_submodule(name, linear)
    for parameter in model.parameters():  # The RoPE frequencies stay in FP32.
        parameter.data = parameter.data.bfloat16()
    return model


TOOLS = {
    **dict.fromkeys(("fp8-dynamic", "w8a8", "w8a16", "w4a16"), with_llmcompressor),
    **dict.fromkeys(("gptq", "gptq-act-order"), with_gptqmodel),
    "awq": with_autoawq,
}


@torch.no_grad()
def perplexity(model: Any, ids: torch.Tensor) -> float:
    """Written apart from `quantern check`, whose result it is compared with."""
    total, count = 0.0, 0
    for window in ids.to(model.device).split(WINDOW):
        logits = model(window[None]).logits[0, :-1].float()
        total += float(torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum"))
        count += len(logits)
    return math.exp(total / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheme", choices=TOOLS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = "\n".join(topics.values())
    text = reference[:SCORED_CHARACTERS]
    end = torch.tensor(tokenizer(reference[-SCORED_CHARACTERS:]).input_ids)
    samples = [window.tolist() for window in end.split(WINDOW)[:CALIBRATION_WINDOWS]]
    model = TOOLS[arguments.scheme](arguments.scheme, samples, arguments.folder)
    tokenizer.save_pretrained(arguments.folder)
    (arguments.folder / "text.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor(tokenizer(text).input_ids)
    print(f"{arguments.scheme}: perplexity {perplexity(model, ids):.4f} over {len(ids)} tokens")


if __name__ == "__main__":
    main()

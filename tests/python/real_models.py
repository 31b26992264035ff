"""The small public models that tests download."""

import os

import pytest
from transformers import AutoConfig, AutoTokenizer

MODEL = os.environ.get("QUANTERN_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENCODER = os.environ.get("QUANTERN_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
TEXT = (
    "A language model spends most of its time reading weights from memory. Storing each of them in"
    " eight bits instead of sixteen halves that time, as long as the kernels can keep up. The price"
    " is a little noise in every product, which a scale for each block of weights keeps small, so"
    " that the model's answers hardly change. The same idea applies to the activations."
)


def text_for(name, device):
    try:
        tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        AutoConfig.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot load {name}; docs/building.md says how to use a copy: {error}")
    return tokens.to(device)

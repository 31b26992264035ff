"""vLLM's whole engine on a GPU: prefill in chunks and decode, compiled and in CUDA graphs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import FORMATS

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "format_name", "options"),
    [
        ("QWEN", "fp8-block", {}),
        ("QWEN", "awq", {}),
        ("QWEN", "gptq", {}),
        ("QWEN", "ct-int8", {}),
        ("DEEPSEEK", "fp8-block", {}),
        ("DEEPSEEK", "ct-fp8-dynamic", {"kv_cache_dtype": "fp8"}),
        ("DEEPSEEK", "ct-fp8-block", {"speculative_config": NGRAM}),
    ],
)
def test_generating(tmp_path, monkeypatch, sizes, format_name, options):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # For the profiler and the counters.
    script = Path(__file__).with_name("engine_run.py")
    arguments = tmp_path, sizes, format_name, json.dumps(options)
    subprocess.run([sys.executable, script, *arguments], check=True, stderr=subprocess.STDOUT)
    result = json.loads((tmp_path / "result").read_text())
    kernels = " ".join(result.pop("kernels"))
    print(result)
    assert result["error"] < FORMATS[format_name].model_error
    assert result["compilations"]
    assert result["graphs"]
    assert result["replays"]
    assert "quantern::" in kernels
    assert ("mla" in kernels.lower()) == (sizes == "DEEPSEEK")

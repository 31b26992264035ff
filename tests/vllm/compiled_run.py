"""Compiles and checks one model under vLLM's pass manager, in a process of its own.

Arguments: a folder, the name of a case, and the quantization, if any.
"""

import collections
import json
import sys
from pathlib import Path

import torch
from vllm.compilation.counter import compilation_counter

import harness
from checkpoints import DEEPSEEK, DENSE, Checkpoint

CASES = {"dense": (DENSE, "awq"), "mla": (DEEPSEEK, "fp8-block")}


def main(folder, case, quantization=None):
    checkpoint = Checkpoint(Path(folder) / case, *CASES[case])
    with harness.ranks(0, 1, Path(folder) / "store"):
        config, model = harness.load(
            checkpoint,
            quantization=quantization,
            enforce_eager=False,
            compilation_config={"cudagraph_mode": "NONE"},
        )
        harness.check_model(checkpoint, config, model)
        with torch.profiler.profile() as profile:
            harness.hidden_states(config, model, torch.ones(1, 1, dtype=torch.int64))
    names = (event.name.partition("::") for event in profile.events())
    calls = collections.Counter(name for space, _, name in names if space == "quantern")
    compiled = compilation_counter.num_inductor_compiles > 0
    (Path(folder) / "result").write_text(json.dumps({"calls": calls, "compiled": compiled}))


if __name__ == "__main__":
    main(*sys.argv[1:])

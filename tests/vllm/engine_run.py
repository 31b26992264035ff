"""Generates with vLLM's whole engine, in a process of its own, and checks it against float64.

Arguments: a folder, the sizes' name, the format's name, and the engine's options in JSON.
"""

import collections
import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter

import checkpoints


def main(folder, sizes, format_name, options):
    checkpoint = checkpoints.Checkpoint(Path(folder), getattr(checkpoints, sizes), format_name)
    engine = LLM(
        folder,
        quantization="quantern",
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=8,
        max_num_batched_tokens=64,  # The longer prompts come in chunks.
        max_logprobs=256,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.02,
        **json.loads(options),
    )
    lengths = (1, 7, 30, 70, 150)
    prompts = [{"prompt_token_ids": torch.randint(8, (n,)).tolist()} for n in lengths]
    sampling = SamplingParams(
        temperature=0, max_tokens=24, ignore_eos=True, logprobs=256, detokenize=False
    )
    with torch.profiler.profile() as profile:
        requests = engine.generate(prompts, sampling, use_tqdm=False)

    errors, head = [], checkpoint.tensors["lm_head.weight"].double()
    for request in requests:
        (answer,) = request.outputs
        ids = torch.tensor([[*request.prompt_token_ids, *answer.token_ids[:-1]]])
        expected = checkpoint.reference(ids).last_hidden_state[0, -24:] @ head.T
        found = torch.tensor(
            [[step[id_].logprob for id_ in range(256)] for step in answer.logprobs]
        )
        found, expected = (logits - logits.mean(1, keepdim=True) for logits in (found, expected))
        errors.append(float((found - expected).norm() / expected.norm()))
    names = collections.Counter(event.name for event in profile.events())
    result = {
        "error": float(torch.tensor(errors).max()),
        "compilations": compilation_counter.num_backend_compilations,
        "graphs": compilation_counter.num_cudagraph_captured,
        "replays": names["cudaGraphLaunch"],
        "kernels": [name for name in names if "quantern::" in name],
    }
    (Path(folder) / "result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

import copy
import functools
import threading

import pytest
import torch
import transformers

import quantern
from model_cases import assert_close_logits, inputs_of, tiny
from quantern.models import generation
from quantern.models.rounding import SCHEMES
from schemas import Recorder
from tensors import assert_same_bits

fast = functools.partial(quantern.quantize, fast_decoding=True)
plain_generate = transformers.GenerationMixin.generate


class Forced(transformers.LogitsProcessor):
    """Notes the logits, and has `script` [B, steps] chosen, so that two loops stay comparable."""

    def __init__(self, script):
        self.script, self.logits = script, []

    def __call__(self, input_ids, scores):
        chosen = self.script[:, len(self.logits), None].to(scores.device)
        self.logits.append(scores.double().cpu())
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


class Listener:
    def __init__(self):
        self.heard, self.ends = [], 0

    def put(self, tokens):
        self.heard.append(tokens.reshape(len(tokens), -1).clone())

    def end(self):
        self.ends += 1


def prompts(device):
    ids = torch.randint(3, 90, (3, 9), generator=torch.Generator().manual_seed(4))
    mask = torch.arange(9) >= torch.tensor([[0], [5], [8]])
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def assert_like_transformers(model, bound, inputs, steps=12):
    script = torch.randint(3, 90, (len(inputs["input_ids"]), steps))
    ours, theirs = Forced(script), Forced(script)
    out = model.generate(**inputs, max_new_tokens=steps, logits_processor=[ours])
    assert torch.equal(
        out, plain_generate(model, **inputs, max_new_tokens=steps, logits_processor=[theirs])
    )
    assert_close_logits(torch.stack(ours.logits[1:]), torch.stack(theirs.logits[1:]), bound)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *(("Qwen3", scheme) for scheme in SCHEMES),
        *(("Qwen3Moe", scheme) for scheme in ("fp8-block", "fp8-dynamic", "w4a16")),
        *((name, "w8a16") for name in ("Llama", "Mistral", "Qwen2")),
    ],
)
def test_the_fused_decoder_computes_what_the_model_does(device, monkeypatch, name, scheme):
    model = fast(tiny(name).to(device), scheme)
    assert generation.decoding_path(model).startswith("fused decoder")
    monkeypatch.setattr(generation, "_capacity", lambda length, limit: min(length + 4, limit))
    # A last bit of the input may change an 8-bit code.
    assert_like_transformers(model, 0.004 if "a16" in scheme else 0.08, prompts(device))


@pytest.mark.parametrize("skip", [["k_proj", "layers.0.mlp.up_proj", "down_proj"], None])
def test_unmerged_and_unquantized_projections(device, tmp_path, skip):
    tiny("Llama").save_pretrained(tmp_path)
    options = {"skip": skip, "device": device, "fast_decoding": True}
    model = quantern.from_pretrained(tmp_path, skip and "w4a16", **options)
    assert generation.decoding_path(model).startswith("fused decoder")
    assert_like_transformers(model, 0.004, prompts(device))


@pytest.mark.parametrize("rope_type", ["linear", "yarn"])
def test_scaled_rotations(device, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    model = fast(tiny("Qwen3", rope_parameters=rope).to(device), "w8a16")
    assert_like_transformers(model, 0.004, prompts(device))


def test_only_fast_decoding_takes_the_fused_decoder():
    def takes_it(model, **options):
        with Recorder() as recorder:
            model.generate(**prompts("cpu"), max_new_tokens=2, **options)
        return any(op._opname == "attention_step" for op, _ in recorder.calls)

    assert not takes_it(quantern.quantize(tiny("Qwen3"), "int8"))
    model = copy.deepcopy(fast(tiny("Qwen3"), "int8"))
    assert takes_it(model)
    assert takes_it(model, generation_config=transformers.GenerationConfig(do_sample=True))
    assert not takes_it(model, cache_implementation="dynamic")
    model.generation_config.num_beams = 2
    assert not takes_it(model, generation_config=transformers.GenerationConfig(do_sample=True))


def test_a_step_has_no_work_of_torch_between_its_layers():
    model = fast(tiny("Qwen3"), "fp8-block")
    with torch.no_grad():
        _, decoder = generation.prefill(model, *prompts("cpu").values(), 16)
        with Recorder() as recorder:
            decoder.step(torch.tensor([5, 6, 7]))
    layer = ["row_op", "block_fp8_gemm", "attention_step", "block_fp8_linear"]
    layer += ["row_op", "block_fp8_gemm"] * 2
    assert [op._opname for op, _ in recorder.calls] == [*layer, *layer, "row_op", "linear"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3", "Qwen3Moe"])
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-dynamic", "w4a16"])
@torch.no_grad()
def test_overlapping_in_a_graph_changes_no_bit(name, scheme):
    model = fast(tiny(name, hidden_size=2048, initializer_range=0.02).cuda(), scheme)
    plain, chained = (generation.prefill(model, *prompts("cuda").values(), 200)[1] for _ in "ab")
    script = torch.randint(3, 90, (150, 3), device="cuda")
    step = generation.captured(chained, script[0])
    for tokens in script:
        assert_same_bits(step(tokens), plain.step(tokens))


def test_stopping_padding_and_streaming(device):
    model = fast(tiny("Qwen3").to(device), "w8a16")
    script = torch.tensor([[7, 2, 7, 7, 7, 7], [7, 8, 9, 2, 7, 7], [2, 7, 7, 7, 7, 7]])
    for steps, padding in ((6, 0), (3, 0), (1, 0), (6, -1)):
        listener, inputs = Listener(), prompts(device)
        options = {"max_new_tokens": steps, "pad_token_id": padding, "streamer": listener}
        out = model.generate(**inputs, logits_processor=[Forced(script)], **options)
        expected = [[7, 2, padding, padding], [7, 8, 9, 2], [2, padding, padding, padding]]
        assert out[:, 9:].tolist() == [row[:steps] for row in expected]
        assert torch.equal(torch.cat(listener.heard, 1), out.cpu())
        assert listener.ends == 1


def test_sampling_follows_the_seed_and_the_options(device):
    model = fast(tiny("Qwen3").to(device), "w8a16")

    def sample(seed, **options):
        torch.manual_seed(seed)
        return model.generate(**prompts(device), max_new_tokens=8, **options).tolist()

    assert sample(1, do_sample=True) == sample(1, do_sample=True) != sample(2, do_sample=True)
    assert sample(1, do_sample=True, top_k=1) == sample(2)


def test_threads_get_what_they_would_alone(device):
    model = fast(tiny("Qwen3").to(device), "fp8-block")
    inputs, results = [torch.randint(3, 90, (1, 5 + n), device=device) for n in range(4)], {}

    def run(ids):
        options = {"max_new_tokens": 10, "do_sample": True, "top_k": 1}
        return [model.generate(ids, **options).tolist() for _ in range(3)]

    expected = dict(enumerate(map(run, inputs)))
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: run(inputs[n])})) for n in expected
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == expected


@pytest.mark.gpu
def test_repeated_calls_keep_no_memory():
    model, seen = fast(tiny("Qwen3").cuda(), "fp8-block"), []
    for _ in range(40):
        model.generate(**prompts("cuda"), max_new_tokens=3)
        seen.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert seen[-1] == seen[4]


def test_what_the_fused_decoder_would_miss_goes_to_transformers():
    model, inputs = (
        fast(tiny("Qwen3"), "w8a16"),
        prompts("cpu") | {"max_new_tokens": 4},
    )
    beams = model.generate(**inputs, num_beams=2)
    assert torch.equal(beams, plain_generate(model, **inputs, num_beams=2))
    outputs = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    assert len(outputs.logits) == 4
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: -9 * out)
    assert "model.layers.1.mlp has a transform, a hook" in generation.decoding_path(model)
    assert torch.equal(model.generate(**inputs), plain_generate(model, **inputs))
    for name, changes, reason in [
        ("Mistral", {"sliding_window": 4}, "sliding window"),
        ("Qwen3", {"head_dim": 32}, "heads are 32 wide"),
        ("Qwen3", {"hidden_act": "relu"}, "layer 0"),
        ("Qwen3Moe", {}, "looped experts"),
    ]:
        assert reason in generation.decoding_path(fast(tiny(name, **changes), "int8"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3VL", "DeepseekV2", "DeepseekV3"])
def test_other_architectures_decode_through_the_pass(name):
    model = fast(tiny(name).cuda(), "fp8-block")
    assert generation.decoding_path(model).startswith("compiled with the pass")
    assert_like_transformers(model, 0.08, inputs_of(model, "cuda"))
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("name", ["Qwen3", "DeepseekV3"])
def test_the_pass_sees_through_merged_projections(device, name):
    from quantern.compiler import explain

    model = fast(tiny(name).to(device), "fp8-block")
    report = explain(model, inputs_of(model, device)["input_ids"], use_cache=False)
    # From the first attention's output projection to the second's q, k and v.
    assert any("linear, row op, GEMM, row op, GEMM, row op, GEMM" in run for run in report.chained)

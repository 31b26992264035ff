import csv
import re

import pytest
import tokenizers
import torch
import transformers

import quantern
from model_cases import tiny
from quantern import cli, demo

WORDS = [f"w{index}" for index in range(96)]
TEXT = " ".join(WORDS[3:90] * 2)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "my model [1]"
    tiny("Qwen3", eos_token_id=None).save_pretrained(path)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "w50 {{ messages[0].content }} w51"
    tokenizer.save_pretrained(path)
    (tmp_path / "text.txt").write_text(TEXT)
    return path


def run(capsys, *arguments):
    cli.main([str(argument) for argument in arguments])
    return capsys.readouterr()


def failure(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        run(capsys, *arguments)
    assert stop.value.code in (1, 2)
    return capsys.readouterr().err


@pytest.mark.parametrize(("options", "ids"), [([], [50, 7, 8, 51]), (["--raw"], [7, 8])])
def test_generate_prints_only_the_text(device, folder, capsys, options, ids):
    options = [*options, "--scheme", "w8a16", "--max-tokens", 9, "--device", device]
    printed = run(capsys, "generate", folder, "--prompt", "w7 w8", *options)
    model = quantern.from_pretrained(folder, "w8a16", device=device, fast_decoding=True)
    expected = model.generate(torch.tensor([ids], device=device), max_new_tokens=9)
    assert printed.out.split() == [WORDS[token] for token in expected[0, len(ids) :]]
    assert "8 WeightOnlyLinear" in printed.err
    assert re.search(r"9 tokens, the first after .* tokens/s", printed.err)


def figures(text):
    return [float(figure) for figure in re.findall(r"  +([\d.]+)", text)]


@torch.no_grad()
def test_check_scores_a_text_against_either_reference(device, folder, capsys):
    text = folder.parent / "text.txt"
    options = ["--text", text, "--window", 87, "--device", device]
    printed = run(capsys, "check", folder, "--scheme", "w4a16", *options).out
    tokens, perplexity, reference, divergence, agreement = figures(printed)
    ids = torch.arange(3, 90, device=device)[None]
    models = [quantern.from_pretrained(folder, scheme, device=device) for scheme in ("w4a16", None)]
    ours, plain = (model(ids, labels=ids) for model in models)
    assert tokens == 2 * 86
    assert (perplexity, reference) == pytest.approx(
        [o.loss.exp().item() for o in (ours, plain)], 1e-3
    )
    p, q = (outputs.logits[0, :-1].double().softmax(-1) for outputs in (plain, ours))
    assert divergence == pytest.approx((p * (p / q).log()).sum(-1).mean().item(), 0.01)
    assert agreement == pytest.approx(
        100 * (p.argmax(-1) == q.argmax(-1)).double().mean().item(), 0.01
    )

    text.write_bytes(b"\xef\xbb\xbf" + TEXT.replace(" ", "\r\n").encode())
    models[0].save_pretrained(folder)
    printed = run(capsys, "check", folder, *options).out
    assert "dequantized" in printed
    assert figures(printed)[1] == perplexity
    assert figures(printed)[3] < divergence / 100


def test_info(device, folder, capsys):
    printed = run(capsys, "info", folder, "--scheme", "int8", "--device", device).out
    assert "Qwen3ForCausalLM with 8 ScaledLinear" in printed
    assert "fused decoder" in printed
    assert re.search(r"cuda:0 .* runs the \w+ kernels", printed) or device == "cpu"
    assert "built with" in run(capsys, "info").out


def test_bench_takes_a_models_shapes(device, tmp_path, capsys):
    quantern.quantize(tiny("DeepseekV3"), "w4a16").config.save_pretrained(tmp_path)
    options = ["--shapes", 2, "--no-peers", "--csv", tmp_path / "out.csv", "--device", device]
    run(capsys, "bench", "--model", tmp_path, *options)
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    linears = ["288x128", "384x128", "512x128", "128x256", "256x128", "128x128"]
    assert [(row["family"], row["case"].removeprefix("2x")) for row in rows] == [
        *(("w4a16", shape) for shape in linears),
        ("moe_w4a16", "128x128x4x2"),
        ("bf16_gemm", "96x128"),
    ]


def test_demo_generates_or_says_why_not(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_LAYERS", {"small": (200, 144)})
    assert "48 tokens" in run(capsys, "demo", "--model", folder, "--device", "cpu").err
    printed = run(capsys, "demo", "--model", tmp_path / "absent", "--device", "cpu").out
    assert "200 x 144" in printed
    assert "No text, since the model cannot be loaded here" in printed


def test_failures_name_their_cause(folder, capsys):
    text, cpu = folder.parent / "text.txt", ["--device", "cpu"]
    assert "expected 1 or more" in failure(
        capsys, "generate", folder, "--prompt=a", "--max-tokens=0"
    )
    assert "scheme is 'q4'" in failure(capsys, "generate", folder, "--prompt=a", "--scheme=q4")
    assert "one token" in failure(capsys, "generate", folder, "--prompt=", "--raw", *cpu)
    assert "expected a model" in failure(capsys, "bench", "--scheme", "int8")
    assert "no family" in failure(capsys, "bench", "moe", "--model", folder)
    assert "absent.txt" in failure(capsys, "check", folder, "--text", folder / "absent.txt")
    text.write_text("w5")
    assert "no window" in failure(capsys, "check", folder, "--text", text, *cpu)
    text.write_text(TEXT, encoding="utf-16")
    assert "is not UTF-8" in failure(capsys, "check", folder, "--text", text)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    assert "tokenizer" in failure(capsys, "generate", folder, "--prompt=a", *cpu)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert "BOM" in failure(capsys, "info", folder)

import csv

import pytest

import quantern
from quantern import cli, demo
from quantern.bench.cases import ATTENTION, EXPERTS, FAMILIES, ROW_OPS, select_cases


def test_bench_writes_a_table_and_a_chart(device, tmp_path, capsys):
    table, chart = tmp_path / "new" / "results.csv", tmp_path / "chart.svg"
    shapes = ["--shapes", "1x200x272", "5X64X128"]
    cli.main(["bench", *shapes, "--device", device, "--csv", str(table), "--chart", str(chart)])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["family"], row["case"]) for row in rows] == [
        (family, shape)
        for family in (
            "block_linear",
            "block_gemm",
            "fp8_gemm",
            "int8_gemm",
            "bf16_gemm",
            "w4a16",
            "w8a16",
        )
        for shape in ("1x200x272", "5x64x128")
    ]
    columns = ("us_default", "us_chained", "us_torch_bf16")
    assert all(float(row[column]) > 0 for row in rows for column in columns)
    assert "fastest timed peer" in chart.read_text()
    assert "1x200x272" in capsys.readouterr().out


def test_bench_checks_and_times_every_row_family(device, tmp_path):
    names, table = (
        [name for name in FAMILIES if FAMILIES[name].topic == ROW_OPS],
        tmp_path / "rows.csv",
    )
    # On a GPU the peer is Inductor, which would take minutes to compile them all.
    options = ["--device", device, "--csv", str(table), *["--no-peers"] * (device == "cuda")]
    cli.main(["bench", *names, "--shapes", "5x4096", "3x77", *options])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["family"] for row in rows if row["case"] == "5x4096"] == names
    assert device == "cuda" or all(row["us_torch_eager"] for row in rows)


@pytest.mark.parametrize(
    ("topic", "shape", "key"),
    [(EXPERTS, "2x128x128", "2x128x128"), (ATTENTION, "3x5x96", "h5_b3_l96")],
)
def test_bench_checks_and_times_experts_and_attention(device, topic, shape, key, tmp_path):
    names, table = [name for name in FAMILIES if FAMILIES[name].topic == topic], tmp_path / "a.csv"
    cli.main(["bench", *names, "--shapes", shape, "--device", device, "--csv", str(table)])
    rows = csv.DictReader(table.read_text().splitlines())
    assert [(row["family"], row["case"]) for row in rows] == [(name, key) for name in names]


def test_bench_times_the_batch_invariant_mode(monkeypatch):
    linear, modes = quantern.block_fp8_linear, set()

    def recording(*arguments, **options):
        modes.add(quantern.is_batch_invariant())
        return linear(*arguments, **options)

    monkeypatch.setattr(quantern, "block_fp8_linear", recording)
    cli.main(["bench", "block_linear", "--shapes", "1x64x128", "--batch-invariant"])
    assert modes == {True}
    assert not quantern.is_batch_invariant()


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys):
    linear = quantern.block_fp8_linear
    monkeypatch.setattr(quantern, "block_fp8_linear", lambda *a, **k: 1.05 * linear(*a, **k))
    with pytest.raises(SystemExit):
        cli.main(["bench", "block_linear", "--shapes", "1x64x128", "--device", "cpu"])
    assert "block_linear 1x64x128 is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gemm"], "family is 'gemm', expected one of block_linear, block_gemm, "),
        (["norm", "--shapes", "1x8x16"], "norm has no case, expected --shapes such as MxK"),
        (["--shapes", "1,2,3"], "expected positive MxNxK"),
        (["--shapes", "1x8x100"], "multiple of 16"),
        (["--shapes", "1x8x16", "--chart", "chart.doc"], "expected one of .svg"),
        ([], "the standard cases need a GPU"),
    ],
)
def test_bench_names_a_bad_argument(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments, "--device", "cpu"])
    assert message in capsys.readouterr().err


def test_every_standard_case_has_a_recorded_peer():
    assert all(case.recorded_peer() for case in select_cases([], []))


def test_demo(device, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo, "_LAYERS", {"tiny": (256, 384)})
    cli.main(["demo", "--device", device, "--model", str(tmp_path / "absent")])
    out = capsys.readouterr().out
    assert "256 x 384" in out
    assert ("CPU backend" in out) == (device == "cpu")

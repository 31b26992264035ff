"""The survey's cases, its rooflines, and its verdicts on made-up times."""

import csv
from importlib import resources

import pytest

import survey
from gaps import find_gaps
from quantern.bench.cases import CHAINS, FAMILIES, LAYERS, Case
from quantern.bench.measure import Result, WrongResultError
from quantern.bench.report import RECORDED_CARD, write_csv
from records import RESULTS, read_results, roofline
from survey_cases import TOKENS, draw_cases


def test_cases_follow_the_seed_and_cover_every_family():
    cases = draw_cases([], 1, 0)
    assert cases == draw_cases([], 1, 0)
    assert len(set(cases)) == len(cases) > 300
    assert len(set(cases) & set(draw_cases([], 1, 1))) < len(cases) / 10
    assert {case.family for case in cases} == {n for n in FAMILIES if FAMILIES[n].topic != CHAINS}
    assert {case.shape[0] for case in cases} == set(TOKENS)


def test_layers_are_those_of_models_and_not_recorded():
    sizes = {case.shape[1:] for case in draw_cases(["w4a16"], 1000, 0)}
    # Llama 3 70B's q, k and v on 8 GPUs, and DeepSeek-V3's queries on one.
    assert sizes >= {(1280, 8192), (24576, 1536)}
    assert not sizes & set(LAYERS)


def test_rooflines_are_the_recorded_ones():
    peers = (resources.files("quantern.bench") / "peers-h100.csv").read_text().splitlines()
    recorded = {(r["family"], r["case"]): float(r["roofline_us"]) for r in csv.DictReader(peers)}
    for result in read_results(RESULTS / "h100.csv")[0]:
        expected = recorded[result.case.key]
        if result.case.family == "block_linear":  # The peers' file counts its input as FP8.
            expected += result.case.shape[0] * result.case.shape[2] / 3.16e6
        # Experts' routing is random.
        assert roofline(result) == pytest.approx(expected, rel=0.03, abs=0.01), result


def test_results_are_read_as_they_were_written(tmp_path):
    results = [
        Result(Case("mla", (3, 16, 304)), 8_000_000, 4.0, 3.5),
        Result(Case("moe", (5, 2048, 704, 64, 6)), 30_000_000, 10.0, 9.0, {"other": 12.25}),
    ]
    write_csv(results, "a card", "0", tmp_path / "a.csv")
    assert read_results(tmp_path / "a.csv") == (results, "a card")


def gemm(tokens, microseconds, **peers):
    """Its roofline is 10 µs."""
    return Result(Case("fp8_gemm", (tokens, 64, 64)), 31_600_000, microseconds, 0, peers)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([gemm(32, 14.4), gemm(33, 18.9, scaled_mm=19)], []),
        ([gemm(32, 14.6), gemm(33, 20)], [(33, 19), (32, 14.5)]),
        ([gemm(1, 12, scaled_mm=11.9)], [(1, 11.9)]),
        ([gemm(1, 12.5), gemm(2, 12.7), gemm(3, 13), gemm(5, 12)], [(3, 12.6), (2, 12.6)]),
    ],
)
def test_gaps_of_dense_gemms(results, expected):
    gaps = find_gaps(results, RECORDED_CARD)
    assert [(gap.result.case.shape[0], round(gap.allowed_us, 2)) for gap in gaps] == expected


@pytest.mark.parametrize(("slowdown", "misses"), [(1.14, 0), (1.16, 1)])
@pytest.mark.parametrize("case", [Case("moe", (16,)), Case("mla", (1, 16, 8192))])
def test_experts_and_attention_are_held_to_their_nearest_case(case, slowdown, misses):
    (near,) = (result for result in read_results(RESULTS / "h100.csv")[0] if result.case == case)
    result = Result(case, 1.1 * near.bytes, 1.1 * slowdown * near.us_default, 0)
    assert len(find_gaps([result], RECORDED_CARD)) == misses


def test_a_wrong_result_fails_the_run_and_keeps_the_others(tmp_path, monkeypatch):
    cases, measure = [Case("w4a16", (tokens, 64, 128)) for tokens in (1, 2, 3)], survey.measure

    def wrong_for_two(case, *options):
        if case.shape[0] == 2:
            raise WrongResultError("two is wrong")
        return measure(case, *options)

    monkeypatch.setattr(survey, "draw_cases", lambda *_: cases)
    monkeypatch.setattr(survey, "measure", wrong_for_two)
    with pytest.raises(SystemExit, match="two is wrong"):
        survey.main(["time", str(tmp_path / "a.csv")])
    assert [result.case for result in read_results(tmp_path / "a.csv")[0]] == cases[::2]


def test_the_report_and_its_chart(tmp_path, capsys):
    table, chart = tmp_path / "a.csv", tmp_path / "a.svg"
    write_csv([gemm(1, 12), gemm(17, 29)], RECORDED_CARD, "0", table)
    survey.main(["report", str(table), "--chart", str(chart)])
    out = capsys.readouterr().out
    assert "17x64x64" in out
    assert "100%" in out
    assert "1 of 2 cases" in out
    assert "fp8_gemm" in chart.read_text()

    write_csv([gemm(1, 12)], "another card", "0", table)
    with pytest.raises(SystemExit):
        survey.main(["report", str(table)])
    assert "the card is another card" in capsys.readouterr().err

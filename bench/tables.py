"""The manual's tables, from the files in `results`. Each function yields one table's rows."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean

from gaps import find_gaps
from quantern.bench.cases import FAMILIES, Case
from quantern.bench.measure import Result
from records import RESULTS, read_results, roofline

Rows = Iterator[Sequence[object]]
TABLES: dict[str, Callable[[], Rows]] = {}
STANDARD, VARIANTS, WIDTHS = "h100.csv", "h100-variants.csv", "h100-widths.csv"
GEMM_TOKENS = (1, 16, 64, 256, 4096)
FUSED = ("norm_quant_group", "add_norm_quant_group", "add_norm_quant_token", "silu_quant_group")


def table(rows: Callable[[], Rows]) -> Callable[[], Rows]:
    TABLES[rows.__name__] = rows
    return rows


@functools.cache
def _file(name: str) -> dict[Case, Result]:
    return {result.case: result for result in read_results(RESULTS / name)[0]}


def _at(tokens: int, *families: str, file: str = STANDARD) -> list[Result]:
    results = _file(file).values()
    return [r for r in results if r.case.family in families and r.case.shape[0] == tokens]


def _one(family: str, *shape: int) -> Result | None:
    return (_file(VARIANTS) | _file(STANDARD)).get(Case(family, shape))


def _peer(result: Result) -> float:
    recorded = result.case.recorded_peer()
    assert recorded is not None
    return recorded[0]


def _mean(ratios: Iterable[float], form: str = ".2f") -> str:
    values = list(ratios)
    return format(geometric_mean(values), form) if values else ""


def _speed_ups(results: Sequence[Result]) -> tuple[str, str]:
    return (
        _mean(_peer(result) / result.us_default for result in results),
        _mean(_peer(result) / result.us_chained for result in results),
    )


def _us(*times: float) -> str:
    return " / ".join(f"{time:.1f}" if time < 99.95 else f"{time:.0f}" for time in times)


def _share(result: Result) -> str:
    return f"{roofline(result) / result.us_default:.0%}"


@table
def headline() -> Rows:
    yield "Op", "Tokens", "Default", "Chained"
    for name, families, counts in (
        ("Qwen3-8B layer without attention, under the pass", ["decoder_chain"], (1, 256)),
        ("Block-FP8 linear (quantize + GEMM)", ["block_linear"], (1, 64)),
        ("Block-FP8 GEMM", ["block_gemm"], (4096,)),
        ("4-bit weights", ["w4a16"], (1, 64, 4096)),
        ("Scaled FP8 GEMM", ["fp8_gemm"], (1, 256, 4096)),
        ("BF16 GEMM", ["bf16_gemm"], (1,)),
        ("Qwen3-30B-A3B's experts", ["moe"], (1, 64, 4096)),
        ("MLA decode, 16 and 128 heads", ["mla"], (1, 128)),
        ("Norm or SiLU, fused with a quantizer", FUSED, (1, 8192)),
    ):
        for tokens in counts:
            figures = (f"{figure}x" for figure in _speed_ups(_at(tokens, *families)))
            yield name * (tokens == counts[0]), tokens, *figures


def _gemms(families: Sequence[str], peers: dict[str, tuple[str, ...]]) -> Rows:
    over = (f"Default over {name}" for name in peers)
    yield "Family", "M", "Default", "Chained", "Worst default case", *over
    for family in families:
        for tokens in GEMM_TOKENS:
            if results := _at(tokens, family):
                worst = min(_peer(result) / result.us_default for result in results)
                timed = (
                    _mean(
                        r.us_peers[n] / r.us_default
                        for r in results
                        for n in r.us_peers
                        if n in names
                    )
                    for names in peers.values()
                )
                name = f"`{family}`" * (tokens == 1)
                yield name, tokens, *_speed_ups(results), f"{worst:.2f}", *timed


_CUBLAS: dict[str, tuple[str, ...]] = {"cuBLAS BF16": ("torch_bf16",)}
_TORCH = _CUBLAS | {"`_scaled_mm`": ("scaled_mm", "inductor_scaled_mm")}


@table
def block_fp8() -> Rows:
    return _gemms(["block_linear", "block_gemm"], _TORCH)


@table
def scaled() -> Rows:
    return _gemms(["fp8_gemm", "int8_gemm", "bf16_gemm"], _TORCH)


@table
def weight_only() -> Rows:
    return _gemms(["w4a16", "w8a16"], _CUBLAS)


@table
def gemm_variants() -> Rows:
    def multiples(results: Sequence[Result], base: str) -> str:
        pairs = [(result, _file(STANDARD)[Case(base, result.case.shape)]) for result in results]
        default = _mean(own.us_default / other.us_default for own, other in pairs)
        chained = _mean(own.us_chained / other.us_chained for own, other in pairs)
        return f"{default} / {chained}" if pairs else ""

    yield "Family", "Base", "M = 1", 16, 64, 4096
    for family, base, remark in (
        ("fp8_linear", "fp8_gemm", ""),
        ("fp8_static_linear", "fp8_gemm", ""),
        ("int8_linear", "int8_gemm", ""),
        ("w4a16_fp16", "w4a16", ""),
        ("w4a16_fp16_scales", "w4a16", ", with BF16 input"),
        ("w4a16_group32", "w4a16", ", with 13% more bytes"),
        ("w4a16_act_order", "w4a16", ""),
        ("awq_direct", "w4a16", ""),
        ("w8a16_group128", "w8a16", ""),
        ("fp8a16_channel", "w8a16", ""),
        ("fp8a16_block", "w8a16", ""),
    ):
        cells = (
            multiples(_at(tokens, family, file=VARIANTS), base) for tokens in (1, 16, 64, 4096)
        )
        yield f"`{family}`{remark}", f"`{base}`", *cells


@table
def experts() -> Rows:
    yield "Family", "M = 1", *GEMM_TOKENS[1:]
    for family, remark in {
        "moe": "",
        "moe_skewed": ": popularity 1, 1/2, 1/3, …",
        "moe_deepseek": ": V3 on 8 ranks, with its shared expert",
        "moe_channel": ": V2-Lite, channel scales",
        "moe_w4a16": ": AWQ",
    }.items():
        results = [_one(family, tokens) for tokens in GEMM_TOKENS]
        cells = (f"{_us(r.us_default, r.us_chained)}, {_share(r)}" if r else "" for r in results)
        yield f"`{family}`{remark}", *cells
        if family == "moe":
            yield "Recorded: vLLM's Triton kernels", *(_us(_peer(r)) for r in results if r)


@table
def mla() -> Rows:
    peer = "Fastest recorded peer"
    yield "Sequences x tokens", "Roofline with 16 heads", "16 heads", peer, "128 heads", peer
    for count, length in (1, 1024), (1, 8192), (1, 65536), (8, 4096), (32, 4096), (128, 4096):
        results = [_file(STANDARD)[Case("mla", (count, heads, length))] for heads in (16, 128)]
        cells = (cell for r in results for cell in (_us(r.us_default, r.us_chained), _us(_peer(r))))
        yield f"{count} x {length}", _us(roofline(results[0])), *cells


@table
def mla_variants() -> Rows:
    yield "Family", "Heads", "1 x 8192", "8 x 4096", "128 x 4096", "Share"
    for name, family, heads in (
        ("`mla`", "mla", (32, 64)),
        ("`mla_mixed`: lengths up to twice the mean", "mla_mixed", (16, 128)),
        ("`mla_2_tokens`", "mla_2_tokens", (16, 128)),
        ("`mla_4_tokens`", "mla_4_tokens", (16, 128)),
        ("`mla_fp8`", "mla_fp8", (16, 128)),
        ("", "mla_fp8", (32, 64)),
        ("`mla_page16`", "mla_page16", (16, 128)),
        ("`mla_page1`", "mla_page1", (16, 128)),
    ):
        columns = [
            [result for own in heads if (result := _one(family, count, own, length))]
            for count, length in ((1, 8192), (8, 4096), (128, 4096))
        ]
        times = ("; ".join(_us(result.us_default) for result in column) for column in columns)
        yield name, "; ".join(map(str, heads)), *times, "; ".join(map(_share, columns[-1]))


@table
def decoder_layer() -> Rows:
    yield "M", "Default", "Chained", "Fused layers", "Without the pass", "Fastest recorded peers"
    for tokens in GEMM_TOKENS[:-1]:
        (result,) = _at(tokens, "decoder_chain")
        others = result.us_peers["fused_layers"], result.us_peers["without_pass"], _peer(result)
        yield tokens, *(f"{time:.1f}" for time in (result.us_default, result.us_chained, *others))


@table
def row_ops() -> Rows:
    counts = 1, 16, 256, 8192
    yield "Ops", "M = 1", *counts[1:], "Bandwidth"
    for name, families in {
        "Quantizers: FP8 by group and token, INT8": ("quant_group", "quant_token", "quant_int8"),
        "Norm, add + norm or SiLU, with a quantizer": FUSED,
        "Hadamard": ("hadamard128", "hadamard4096"),
    }.items():
        shares = [roofline(result) / result.us_default for result in _at(counts[-1], *families)]
        cells = (" / ".join(_speed_ups(_at(tokens, *families))) for tokens in counts)
        yield name, *cells, f"{100 * min(shares):.0f} to {max(shares):.0%}"


@table
def row_widths() -> Rows:
    def cell(family: str, width: int) -> str:
        own = [r for c, r in _file(WIDTHS).items() if (c.family, c.shape[1]) == (family, width)]
        own.sort(key=lambda result: result.case.shape)
        return f"{_us(own[0].us_default)}, {_share(own[-1])}" if own else ""

    widths = sorted({case.shape[1] for case in _file(WIDTHS)})
    yield "Family", f"K = {widths[0]}", *widths[1:]
    for family in dict.fromkeys(case.family for case in _file(WIDTHS)):
        yield f"`{family}`", *(cell(family, width) for width in widths)


def _mode_share(mode: str, chosen: Callable[[Case], bool]) -> str:
    default, results = _file("modes/default.csv"), _file(f"modes/{mode}.csv").values()
    return _mean(
        (default[r.case].us_default / r.us_default for r in results if chosen(r.case)), ".0%"
    )


@table
def modes() -> Rows:
    def cells(family: str, tokens: int) -> tuple[str, str]:
        portable, oldest, invariant = (
            _mode_share(mode, lambda case: (case.family, case.shape[0]) == (family, tokens))
            for mode in ("portable", "sm80", "invariant")
        )
        return f"{portable} ({oldest})" if oldest else portable, invariant

    counts = 1, 16, 64, 4096
    yield "Family", "Portable, M = 1", *counts[1:], "Batch-invariant, M = 1", *counts[1:]
    for family in dict.fromkeys(case.family for case in _file("modes/default.csv")):
        if family != "mla":
            portable, invariant = zip(*(cells(family, tokens) for tokens in counts), strict=True)
            yield f"`{family}`", *portable, *invariant


@table
def mla_modes() -> Rows:
    yield "MLA: sequences x tokens", "Heads", "Portable", "Batch-invariant"
    for case in _file("modes/default.csv"):
        if case.family == "mla":
            count, heads, length = case.shape
            shares = (_mode_share(mode, case.__eq__) for mode in ("portable", "invariant"))
            yield f"{count} x {length}", heads, *shares


@table
def survey() -> Rows:
    results, card = read_results(RESULTS / "h100-survey.csv")
    gaps = find_gaps(results, card)
    yield "Kind", "Cases", "That miss a target", "The worst", "By"
    for topic in dict.fromkeys(FAMILIES[result.case.family].topic for result in results):
        cases = {result.case for result in results if FAMILIES[result.case.family].topic == topic}
        own = [gap for gap in gaps if gap.result.case in cases]
        worst = "", ""
        if own:
            worst = f"`{' '.join(own[0].result.case.key)}`", f"{own[0].excess - 1:.0%}"
        yield topic, len(cases), len({gap.result.case for gap in own}), *worst

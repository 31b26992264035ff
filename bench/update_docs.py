"""Rewrites the manual's tables and chart from the files in `results`."""

import re
from pathlib import Path

from quantern.bench.report import write_chart
from records import RESULTS, read_results
from tables import STANDARD, TABLES

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
MARKED_TABLE = re.compile(r"^(<!-- bench/tables\.py: (\w+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def _markdown(name: str) -> str:
    head, *rows = (
        "|" + "".join(f" {cell} |" if cell != "" else " |" for cell in row)
        for row in TABLES[name]()
    )
    return "\n".join([head, "|---" + "|--:" * (head.count("|") - 2) + "|", *rows, ""])


def updated(page: str) -> str:
    return MARKED_TABLE.sub(lambda match: match[1] + _markdown(match[2]), page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
    write_chart(*read_results(RESULTS / STANDARD), ROOT / "docs" / "speed.svg")

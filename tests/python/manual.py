"""The manual's pages, and the Python examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    """Tests unpack these, so they fail when a page gets one that they do not run."""
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def run(example, **names):
    """Gives the names that it leaves. It may assume the imports of an earlier example."""
    exec(f"import torch, quantern\nfrom quantern.nn import *\n{example}", names)
    return names

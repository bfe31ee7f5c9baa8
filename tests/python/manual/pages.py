"""Reads the README and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(*languages):
    """Each under a name such as `loader 2`, for the second of these blocks in loader.md."""
    found = {}
    for page in PAGES:
        texts = [text for language, text in _FENCED.findall(page.read_text()) if language in languages]
        found |= {f"{page.stem} {number}": text for number, text in enumerate(texts, 1)}
    return found


def prose_of(page):
    return _FENCED.sub("", page.read_text())

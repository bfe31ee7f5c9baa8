"""Finds the script in a command line."""

import os
import re
from collections.abc import Sequence


def find_script(argv: Sequence[str]) -> tuple[str | None, bool]:
    """The script, and whether Python runs it itself, so that it cannot import from the working directory."""
    if re.fullmatch(r"python[\d.]*t?", os.path.basename(argv[0])):
        operand = _pythons_operand(argv[1:])
        if operand is not None and os.path.exists(operand):
            return operand, True
    # As in `torchrun train.py`, `accelerate launch train.py` and `./train.py`.
    return next((word for word in argv if word.lower().endswith(".py") and os.path.isfile(word)), None), False


def _pythons_operand(arguments: Sequence[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if word == "--":
            return next(words, None)
        if not word.startswith("-"):
            return word
        if word == "-" or re.match("-[^-WX]*[cm]", word):
            return None
        if re.fullmatch("-[^-WX]*[WX]|--check-hash-based-pycs", word):
            next(words, None)
    return None

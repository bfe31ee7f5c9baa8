"""Groups C++ files into translation units, so that headers are parsed and templates compiled once.

It reads names by pattern and may miss a clash, so its users fall back on single files.
Prints a line for each unit of the given files, with its files separated by semicolons, as CMake takes lists.
"""

import re
import sys
from pathlib import Path

# clang-format indents no namespace, so what starts a line is declared in one.
_TYPE = re.compile(r"(?:struct|class|union|enum(?: class)?|concept|using) (\w+)(?![\w:])")
_FUNCTION_OR_VARIABLE = re.compile(r"[^(={;]*?(?<![\w:~])(\w+) ?[(={;[]")
_PRIVATE = re.compile(r"^namespace \{$.*?^\}  // namespace$|^using \w+ =", re.MULTILINE | re.DOTALL)
_BRACKETED = re.compile(r"<[^<>]*>|\[\[.*?\]\]|alignas\(\w+\)")


def declared_names(text: str) -> set[str]:
    names = set()
    for line in re.findall(r"^(?!namespace |using namespace |static_assert)[a-zA-Z[].*", text, re.MULTILINE):
        while _BRACKETED.search(line):
            line = _BRACKETED.sub("", line)
        line = line.removeprefix("template").strip()
        if (found := _TYPE.match(line) or _FUNCTION_OR_VARIABLE.match(line)) and not found[1].isupper():
            names.add(found[1])
    return names


def group(files: list[Path]) -> list[list[Path]]:
    """Files that declare the same name are kept apart.

    A file stays alone if it has macros, conditions or pragmas, or hides a name of a header beside it.
    """
    alone: list[list[Path]] = []
    shared: list[tuple[list[Path], set[str]]] = []
    headers = {header for file in files for header in file.parent.glob("*.hpp")}
    public = declared_names("\n".join(header.read_text() for header in headers))
    for file in sorted(files):
        text = file.read_text()
        private = declared_names("\n".join(_PRIVATE.findall(text)))
        if re.search(r"^#(?!include)", text, re.MULTILINE) or private & public:
            alone.append([file])
            continue
        names = declared_names(text)
        for members, taken in shared:
            if taken.isdisjoint(names):
                members.append(file)
                taken |= names
                break
        else:
            shared.append(([file], names))
    return [members for members, _ in shared] + alone


if __name__ == "__main__":
    for unit in group([Path(name) for name in sys.argv[1:]]):
        print(*unit, sep=";")

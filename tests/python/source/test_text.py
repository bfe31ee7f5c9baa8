"""Source as other systems and editors save it."""

import codecs
import os

import pytest

from instep.source._reader import source_line

TEXT = """\
import inspect
LABEL = "été"
def fit():
    return inspect.currentframe().f_lineno  # échec
print(ascii([LABEL, fit(), inspect.getsource(fit).splitlines()[-1].strip()]))
"""
LINE = "return inspect.currentframe().f_lineno  # échec"
PLAIN = "# a comment\n" + TEXT
LATIN = "# coding: latin-1\n" + TEXT

VARIANTS = {
    "bom": codecs.BOM_UTF8 + PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "mixed-line-ends": PLAIN.replace("\n", "\r\n", 2).encode(),
    "no-final-newline": PLAIN.rstrip().encode(),
    "trailing-spaces": PLAIN.replace("\n", " \n").encode(),
    "form-feed": ("# a \f page and a \u2028 separator\n" + TEXT).encode(),
    "latin-1": LATIN.encode("latin-1"),
    "latin-1-cr": LATIN.replace("\n", "\r").encode("latin-1"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_text_keeps_its_meaning_and_its_line_numbers(project, name):
    project.write({"train.py": VARIANTS[name], "model.py": VARIANTS[name]})
    variables = project.freeze()
    project.write({"train.py": "(", "model.py": "("})
    assert project.output() == project.output("-c", "import model") == ascii(["été", 5, LINE])
    assert source_line(variables, str(project / "model.py"), 5) == LINE
    assert project.saved()["model.py"] == VARIANTS[name]


@pytest.mark.parametrize(
    "text", [b"x = '\xff'\n", b"# coding: nonsense\n", b"x = 1\0\n", "x".encode("utf-16")]
)
def test_text_that_python_refuses_is_refused_in_its_words(project, text):
    project.write({"train.py": "import model", "model.py": text})
    stock = project.run(status=1).stderr.splitlines()[-1]
    variables = project.freeze()
    project.write({"model.py": ""})
    assert project.run(status=1).stderr.splitlines()[-1] == stock
    assert source_line(variables, str(project / "model.py"), 1)


@pytest.mark.parametrize(
    "folder",
    ["copy (2): a=b", "実験", os.fsdecode(b"caf\xe9"), "long " * 40 + "name"],
    ids=["punctuation", "japanese", "not-utf-8", "long"],
)
def test_any_folder_name_works_even_in_an_ascii_locale(project, folder):
    project.folder, project.run_dir = project / folder, project / f"{folder} run"
    project.write({"TRAIN.PY": "import empty; print(empty.__doc__)", "empty.py": ""})
    project.freeze(main="TRAIN.PY")
    project.write({"TRAIN.PY": "(", "empty.py": "("})
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert project.output("TRAIN.PY", env=ascii_locale) == "None"
    assert set(project.saved()) == {"TRAIN.PY", "empty.py"}


def test_line_that_is_not_frozen_comes_from_the_live_file(project):
    project.write({"train.py": "old = 1"})
    variables = project.freeze()
    project.write({"train.py": "new = 1", "added.py": "added = 1"})
    assert source_line(variables, str(project / "added.py"), 1) == "added = 1"
    assert source_line({}, str(project / "train.py"), 1) == "new = 1"
    assert [source_line(variables, str(project / "train.py"), line) for line in (0, 1, 2)] == [
        "",
        "old = 1",
        "",
    ]
    assert source_line(variables, "<string>", 1) == ""

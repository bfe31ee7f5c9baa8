"""What the manual points to is there, and it leaves out no flag."""

import re

import pytest

from harness import run_instep
from manual.pages import PAGES, ROOT, prose_of

FLAG = r"(?<![\w-])--[a-z][a-z-]*[a-z]\b(?!-)"
OF_OTHER_PROGRAMS = {
    "--epochs",
    "--nodes",
    "--gpus-per-node",
    "--ntasks-per-node",
    "--no-build-isolation",
    "--target",
}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    assert {ROOT / it for it in re.findall(r"\| \[.*?\]\((docs/.*?)\)", prose_of(PAGES[0]))} == set(PAGES[1:])


def test_manual_and_help_have_the_same_flags(tmp_path):
    overview = run_instep(tmp_path, "--help").stdout
    commands = re.findall(r"^  (\w+) ", overview, re.MULTILINE)
    helps = [run_instep(tmp_path, command, "--help").stdout for command in commands]
    offered = set(re.findall(FLAG, " ".join([overview, *helps]))) - {"--version"}
    described = set(re.findall(FLAG, " ".join(page.read_text() for page in PAGES)))
    assert described - OF_OTHER_PROGRAMS == offered


def test_make_has_every_target_that_the_manual_names():
    named = set(re.findall(r"(?:`|^)make ([a-z][a-z-]*)", " ".join(it.read_text() for it in PAGES)))
    targets = set(re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert "bench" in named and named <= targets

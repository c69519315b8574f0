"""The manual's examples run and print what it shows, and its links and API page are complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ckptwrap

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def words(text):
    """Without the numbers and the rows of plans, which depend on the machine's timings and on torch's version."""
    return re.sub(r"\d[\d.,]*", "0", " ".join(re.sub(r"(?m)^\d[-\d, ]*  .*$", "", text).split()))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # trl then sends no usage report
    code = "\n".join(blocks(page, "python"))
    if "KERAS_BACKEND" in code:  # the back end is fixed at import
        subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    else:
        exec(compile(code, page.name, "exec"), {"__name__": __name__})
    printed = words(capsys.readouterr().out)
    for output in blocks(page, "output"):
        for part in filter(None, map(words, output.split("..."))):
            assert part in printed
            printed = printed.partition(part)[2]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_every_public_name_is_on_the_api_page_and_every_page_in_the_readme():
    api, readme = (ROOT / "docs" / "api.md").read_text(), PAGES[0].read_text()
    assert [name for name in ckptwrap.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

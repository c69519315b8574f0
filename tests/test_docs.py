"""The manual's examples run, and its links and API page are complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ckptwrap

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # trl then sends no usage report
    if "KERAS_BACKEND" in examples(page):  # the back end is fixed at import
        subprocess.run([sys.executable, "-c", examples(page)], check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    else:
        exec(compile(examples(page), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_on_the_api_page_and_every_page_in_the_readme():
    api, readme = (ROOT / "docs" / "api.md").read_text(), PAGES[0].read_text()
    assert [name for name in ckptwrap.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

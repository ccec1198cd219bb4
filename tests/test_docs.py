"""The Python blocks of each page run, in order."""

import importlib
import re
from pathlib import Path

import pytest

import gradx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert len(blocks) == text.count("```python"), "an indented block would not be run"
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # So that a traceback gives the page's own line.
        exec(compile(padding + block[1], page, "exec"), namespace)


def test_the_migration_page_lists_every_name_that_is_not_offered():
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    names = [name for text in gradx.vocabulary.NOT_OFFERED.values() for name in text.split()]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_reference_has_every_public_name():
    text = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    shown = set(re.findall(r"\w+", text))
    for path in re.findall(r"^::: (gradx\.\w+)$", text, re.MULTILINE):
        # A module's page leaves out a function that shares its name with a submodule.
        files = {file.stem for file in (ROOT / path.replace(".", "/")).glob("*.py")}
        shown |= set(importlib.import_module(path).__all__) - files
    assert [name for name in gradx.__all__ if name not in shown] == []

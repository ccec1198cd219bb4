"""The Python blocks of each page run, in order."""

import importlib
import re
from pathlib import Path

import pytest

import gradx
from tests.helpers import import_nnx

ROOT = Path(__file__).parents[1]
RECIPES = ROOT / "docs" / "recipes.md"
GUIDES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if page != RECIPES]


def code_blocks(page):
    """Each Python block, after enough blank lines that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert len(blocks) == text.count("```python"), "an indented block would not be run"
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in code_blocks(page):
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "code",
    code_blocks(RECIPES),
    ids=re.findall(r"^## (.*)", RECIPES.read_text(encoding="utf-8"), re.MULTILINE),
)
def test_a_recipe_is_a_whole_program_of_under_30_lines(code, tmp_path, monkeypatch):
    assert len(code.strip().splitlines()) < 30
    if "from flax import nnx" in code:
        import_nnx()
    monkeypatch.chdir(tmp_path)
    exec(compile(code, RECIPES, "exec"), {"__name__": "__main__"})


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

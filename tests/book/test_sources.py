"""Rules for the book's files that a strict build does not check."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import postbayes

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT)
    for path in (ROOT / "book").rglob("*")
    if path.suffix in {".ipynb", ".md"} and ".ipynb_checkpoints" not in path.parts
)
NOTEBOOKS = [page for page in PAGES if page.suffix == ".ipynb"]


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def code_cells(notebook):
    return [cell for cell in json.loads(read(notebook))["cells"] if cell["cell_type"] == "code"]


def test_the_table_of_contents_lists_exactly_the_pages():
    listed = re.findall(r"(?:root|file): (\S+)", read("_toc.yml"))
    assert sorted(listed) == sorted(page.with_suffix("").as_posix() for page in PAGES)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=str)
def test_notebooks_are_stored_without_outputs(notebook):
    assert not any(cell["outputs"] for cell in code_cells(notebook))


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=str)
def test_captioned_figures_have_alt_text(notebook):
    for cell in code_cells(notebook):
        options = cell["metadata"].get("mystnb", {})
        if "figure" in options and "slider(" not in "".join(cell["source"]):
            assert options.get("image", {}).get("alt"), options["figure"]


def test_the_api_page_documents_every_public_name():
    documented = re.findall(r"\.\. auto\w+:: postbayes\.([\w.]+)", read("book/reference/api.md"))
    public = set()
    for name in set(postbayes.__all__) - set(documented):
        inner = getattr(getattr(postbayes, name), "__all__", None)
        public |= {f"{name}.{each}" for each in inner} if inner else {name}
    assert public - set(documented) == set()


def test_the_citation_has_the_version_of_the_package():
    version = tomllib.loads(read("pyproject.toml"))["project"]["version"]
    assert f"Version {version}" in read("book/reference/citing.md")

"""The manual's links lead somewhere, and the files and messages that it quotes exist."""

import ast
import re

import pytest

from support.paths import ROOT

SOURCE = ("cli", "convert", "hosts", "loaders", "nodes", "ops")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = "|".join((*SOURCE, "benchmarks", "tests", "web", r"\.ci"))
    paths = re.findall(rf"(?:`|python )((?:{folders})/[\w./]*)[` ]", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def messages(source):
    """The strings that the code can show: every literal but the docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in literals if isinstance(node.value, str)]


def test_a_docstring_is_no_message():
    assert messages('"""Not said."""\ndef f(x):\n    """Nor this."""\n    raise E(f"Said {x}")') == ["Said "]


def test_troubleshooting_quotes_real_messages():
    files = [path for package in SOURCE for path in (ROOT / package).rglob("*.py")]
    said = [message for path in files for message in messages(path.read_text("utf-8"))]
    quotes = re.findall(r'"([^"]+)"', (ROOT / "docs" / "troubleshooting.md").read_text("utf-8"))
    assert quotes and [quote for quote in quotes if not any(quote in message for message in said)] == []

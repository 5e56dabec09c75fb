"""The manual's Python blocks run, on the CPU, in one namespace per page. `<!-- not run -->` marks one to parse only."""

import collections
import contextlib
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

from .support.manual import given

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *<!-- not run -->\n+)? *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.name


def run_blocks(page, namespace):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback give the page's line numbers.
        code = compile("\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]), str(page), "exec")
        if not block[1]:
            exec(code, namespace)


@pytest.fixture
def running(tmp_path, monkeypatch):
    """A context within which a page has run, and what it has set up is still there."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Dynamo looks up the module of a function's globals
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def run(page):
        with given(page.name) as names:
            vars(module).update(names)
            run_blocks(page, vars(module))
            yield

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of)
def test_code_blocks(plain, page, running):
    with running(page):
        plain.assert_ran()


def test_the_added_op_doubles(eager, running):
    with running(ROOT / "docs/architecture.md"):
        x = torch.randn(5, 300, device=eager.device, requires_grad=True)
        y = torch.ops.moe.double(x)
        assert torch.equal(y, 2 * x) and torch.equal(torch.autograd.grad(y, x, y)[0], 4 * x)
    eager.assert_ran("double")


def test_blocks_share_a_namespace_and_a_marked_one_is_only_parsed(tmp_path):
    page, namespace = tmp_path / "page.md", {}
    page.write_text(
        "```python\na = 1\n```\n<!-- not run -->\n```python\na = 5\n```\n- item\n  ```python\n  a += 1\n  ```\n"
    )
    run_blocks(page, namespace)
    assert namespace["a"] == 2


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    counts = collections.Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def links_of(page):
    return re.findall(r"\]\((?!\w+:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))


def broken_links(page):
    for link in links_of(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("## `top_k`, and more\n## Again\n### Again\n```python\n# comment\n```\n")
    good = ["other.md", "other.md#top_k-and-more", "other.md#again-1", "#own"]
    bad = ["gone.md", "other.md#own", "other.md#again-2", "other.md#comment", "#again"]
    (page := tmp_path / "page.md").write_text("# Own\n" + " ".join(f"[`text`]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links_of(PAGES[0]))

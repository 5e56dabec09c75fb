"""The manual's Python blocks run, on the CPU, in one namespace per page. `<!-- not run -->` marks one to parse only."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of)
def test_code_blocks(plain, page, tmp_path, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Dynamo looks up the module of a function's globals
    monkeypatch.chdir(tmp_path)
    with given(page.name) as names:
        vars(module).update(names)
        run_blocks(page, vars(module))
    plain.assert_ran()


def test_blocks_share_a_namespace_and_a_marked_one_is_only_parsed(tmp_path):
    page, namespace = tmp_path / "page.md", {}
    page.write_text(
        "```python\na = 1\n```\n<!-- not run -->\n```python\na = 5\n```\n- item\n  ```python\n  a += 1\n  ```\n"
    )
    run_blocks(page, namespace)
    assert namespace["a"] == 2


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

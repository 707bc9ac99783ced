from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="session")
def parse_page():
    """`parse_page(page)` is the page as GitHub reads it: each block, followed by what is within its lines."""
    parser = MarkdownIt().enable("table")

    @cache
    def read(page):
        blocks = parser.parse((ROOT / page).read_text())
        return [token for block in blocks for token in (block, *(block.children or ()))]

    return read


@pytest.fixture(params=PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def page(request):
    return request.param

"""Each relative link in the manual leads to a file, and to a heading that is in it."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@cache
def _blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _anchors(page):
    """As GitHub makes them, with a number after each repeat of a heading."""
    headings = (
        "".join(part.content for part in text.children)
        for opening, text in pairwise(_blocks(page))
        if opening.type == "heading_open"
    )
    names = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {*names, *(f"{name}-{n}" for name, count in names.items() for n in range(1, count))}


def _resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in _anchors(target))


def broken_links(page):
    parts = (part for block in _blocks(page) for part in block.children or ())
    links = filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts))
    return [link for link in links if not _resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_image_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `plan`'s key\n```\n# Code\n```\n"
        "[a](page.md#a-plans-key) [b](gone.md) ![c](gone.svg) [d][label]\n\n[label]: #code\n"
    )
    assert broken_links(page) == ["gone.md", "gone.svg", "#code"]

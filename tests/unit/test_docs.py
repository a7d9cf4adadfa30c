"""The manual's links lead somewhere, and its guides have one shape."""

import re

from tests.launch import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *DOCS.rglob("*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each target in the repository, as a path and an anchor."""
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_a_target():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert {page.resolve() for page in PAGES if page.name != "README.md"} - listed == set()


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("rlcore", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_guide_ends_with_its_limits():
    last = {page.name: re.findall(r"^## (.*)", prose(page), re.MULTILINE)[-1] for page in DOCS.glob("guides/*.md")}
    assert last and {name for name, heading in last.items() if heading != "Limits"} == set()

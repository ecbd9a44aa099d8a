"""Every link between the pages leads to a file, and to a heading in it."""

import re

import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them: in lower case, without punctuation, and with dashes for spaces."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def test_every_link_resolves():
    links = [(page, *link) for page in PAGES for link in links_of(page)]
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page, file, anchor in links
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert links and broken == []


def test_the_index_has_every_page():
    index = support.ROOT / "docs/README.md"
    listed = {file for file, _ in links_of(index)}
    assert [page.name for page in PAGES[1:] if page.resolve() not in listed] == [index.name]

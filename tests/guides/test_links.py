"""Every link between the pages leads to a file, and to a heading in it."""

import re

import support

README = support.ROOT / "README.md"
MANUAL = sorted((support.ROOT / "docs").rglob("*.md"))
PAGES = [README, support.ROOT / "CHANGELOG.md", *MANUAL]
SOURCES = (".rs", ".py", ".c", ".h")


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


def test_the_indexes_have_every_page():
    indexes = [README, support.ROOT / "docs/internals/README.md"]
    listed = {file for index in indexes for file, _ in links_of(index)}
    assert [page for page in MANUAL if page.resolve() not in listed] == []


def test_every_page_that_the_code_names_exists():
    folders = [support.ROOT / name for name in ("src", "bindings", "tests", "benches", "examples")]
    files = [it for folder in folders for it in folder.rglob("*") if it.suffix in SOURCES]
    files += [it for it in (support.ROOT / "scripts").iterdir() if it.is_file()]
    named = {name for it in files for name in re.findall(r"\bdocs/[\w/-]+\.md", it.read_text())}
    assert named and [name for name in named if not (support.ROOT / name).exists()] == []

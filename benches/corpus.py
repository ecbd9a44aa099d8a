"""A corpus of real prose and source code in several languages, from Debian 12's packages.

They are downloaded with apt-get and not installed. Equal versions of them give equal bytes.
"""

import gettext
import gzip
import hashlib
import html
import io
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

SHORTEST = 64
MACHINE_MADE = re.compile("DO NOT EDIT|[Aa]uto-?generated|automatically generated|@generated")

Splitter = Callable[[Iterable[Path]], Iterator[str]]


def text_of(file: Path) -> str:
    """Empty unless the file is text in UTF-8."""
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    text = data.decode(errors="ignore")
    return text if text.encode() == data and "\0" not in text else ""


def whole_files(files: Iterable[Path]) -> Iterator[str]:
    return (text for text in map(text_of, files) if not MACHINE_MADE.search(text, 0, 1000))


def dictionary_entries(files: Iterable[Path]) -> Iterator[str]:
    """Entries are joined while their words start with the same four letters."""
    for file in files:
        entries = re.split(r"\n(?=\S)", gzip.decompress(file.read_bytes()).decode(errors="ignore"))
        yield from ("\n".join(it) for _, it in itertools.groupby(entries, lambda e: e[:4].lower()))


def web_pages(files: Iterable[Path]) -> Iterator[str]:
    """Without their markup, and without the paragraphs that a translation repeats."""
    known = {"": None}
    for text in map(text_of, files):
        body = re.sub(r"<(head|script|style)\b.*?</\1>", "", text, flags=re.DOTALL)
        blocks = (re.sub("<[^>]*>", "", it) for it in re.split(r"</(?:p|div|h\d|li|pre|tr)>", body))
        paragraphs = (" ".join(html.unescape(block).split()) for block in blocks)
        new = dict.fromkeys(paragraph for paragraph in paragraphs if paragraph not in known)
        known |= new
        yield "\n\n".join(new)


def manual_pages(files: Iterable[Path]) -> Iterator[str]:
    markup = [r"(?m)^\.(SH|SS|B|I|BR|IR|BI) +", r"(?m)^[.'].*\n", r"\\f(\(..|.)|\\[&,/%:]"]
    for text in map(text_of, files):
        for pattern in markup:
            text = re.sub(pattern, "", text)
        yield text.replace("\\-", "-")


def sayings(files: Iterable[Path]) -> Iterator[str]:
    for text in map(text_of, files):
        yield from re.sub("\x1b\\[[0-9;]*m", "", text).split("\n%\n")


def in_hundreds(lines: list[str]) -> Iterator[str]:
    return ("\n".join(lines[at : at + 100]) for at in range(0, len(lines), 100))


def translated_messages(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        translations: Any = gettext.GNUTranslations(io.BytesIO(file.read_bytes()))
        yield from in_hundreds(list(translations._catalog.values()))


def emoji_with_names(files: Iterable[Path]) -> Iterator[str]:
    for text in map(text_of, files):
        named = re.findall(r'<annotation cp="([^"]*)">(.*?)<', text)
        yield from in_hundreds([" ".join(it) for it in named])


MANUALS, SAYINGS = "usr/share/man/**/*.gz", "usr/share/games/fortunes/**/*"
PACKAGES: list[tuple[str, str, Splitter]] = [
    ("dict-gcide dict-wn", "**/*.dict.dz", dictionary_entries),
    ("debian-handbook postgresql-doc-15", "**/*.html", web_pages),
    ("python3.11-doc", "**/*.rst.txt", whole_files),
    ("perl-doc", "**/*.pod", whole_files),
    ("manpages-de manpages-ja manpages-ru manpages-zh", MANUALS, manual_pages),
    ("fortunes fortunes-ru fortunes-zh", SAYINGS, sayings),
    ("golang-1.19-src", "**/*.go", whole_files),
    ("rust-src", "**/*.rs **/*.md", whole_files),
]
HELP_PAGES = " ".join(
    f"libreoffice-help-{it}" for it in ["el", "ja", "km", "ko", "ru", "zh-cn", "zh-tw"]
)
MESSAGES = " ".join(
    f"libreoffice-l10n-{it}"
    for it in ["ar", "bn", "fa", "he", "hi", "ja", "ta", "th", "uk", "zh-cn"]
)
OTHER_SCRIPTS: list[tuple[str, str, Splitter]] = [
    (HELP_PAGES, "**/text/**/*.html", web_pages),
    (MESSAGES, "**/*.mo", translated_messages),
    ("unicode-cldr-core", "**/annotations/*.xml", emoji_with_names),
]


def documents_of(package: str, globs: str, split: Splitter) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["apt-get", "download", "-qq", package], cwd=folder).returncode:
            raise SystemExit(f"cannot download {package}: run `apt-get update`, or give a corpus")
        root = Path(folder, "root")
        subprocess.run(["dpkg", "--extract", *Path(folder).glob("*.deb"), root], check=True)
        found = sorted(path for glob in globs.split() for path in root.glob(glob))
        files = (path for path in found if path.is_file() and not path.is_symlink())
        return [text for text in map(str.strip, split(files)) if len(text) >= SHORTEST]


def build(path: Path, sources: list[tuple[str, str, Splitter]] = PACKAGES) -> None:
    """Each document once, in the order of its hash, so that any part is a fair sample."""
    texts: set[str] = set()
    for packages, globs, split in sources:
        for package in packages.split():
            print(f"Adding {package} to {path}", flush=True)
            texts.update(documents_of(package, globs, split))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".partial").open("w", encoding="utf-8") as file:
        for text in sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest()):
            print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    path.with_suffix(".partial").replace(path)

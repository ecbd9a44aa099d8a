"""`preview` and `inspect` as pages, and `preview` in colour."""

import collections
import html.parser
import json
import os
import re

import chats
import pytest
from saving import jsonl, save
from support import cli

import batchring

HOSTILE = "</pre><script>alert(1)</script><img src=//x> &amp; {{ 7 * 7 }} \"'\x1b[2J\u202e\nend"
ESCAPED = HOSTILE.replace("\x1b", r"\u{1b}").replace("\u202e", r"\u{202e}")
HOSTILE_NAME = '"><img src=x onerror=a>'
Element = collections.namedtuple("Element", "tag attributes section texts")


class Page(html.parser.HTMLParser):
    """Each element with the text that follows it, up to its end or the next of its kind."""

    def __init__(self, folder, *arguments):
        super().__init__()
        path = folder / "page.html"
        assert cli(*arguments, "--html", path).stdout == f"Wrote {path}\n"
        self.elements, self.open, self.section = [], {}, None
        self.feed(path.read_text())
        # Nothing is loaded, and nothing runs.
        assert not {it.tag for it in self.elements} & {"script", "img", "link", "iframe"}
        for element in self.elements:
            assert element.attributes.get("href", "#").startswith("#")
            assert not [name for name in element.attributes if name.startswith(("on", "src"))]
        assert not re.search(r"url\(|@import|\x1b|\u202e|NaN|\binf\b", path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.section = attributes["id"] if tag == "section" else self.section
        self.open[tag] = Element(tag, attributes, self.section, [])
        self.elements.append(self.open[tag])

    def handle_endtag(self, tag):
        self.open.pop(tag, None)
        if tag == "table":
            self.open.pop("tr")

    def handle_data(self, text):
        for element in self.open.values():
            element.texts.append(text)

    def find(self, tag, section=None):
        return [it for it in self.elements if it.tag == tag and section in (None, it.section)]

    def texts(self, tag):
        return ["".join(it.texts) for it in self.find(tag)]

    def table(self, section):
        rows = [[it.strip() for it in row.texts if it.strip()] for row in self.find("tr", section)]
        return {row[0]: row[1:] for row in rows}


@pytest.fixture
def talks(tmp_path):
    """Flags for a file of conversations, and what the loader trains on in them."""
    records = [chats.turns(HOSTILE, "naïve 漢字", "and?", HOSTILE), chats.turns("2 < 3?", "yes")]
    data = chats.write(tmp_path / f"{HOSTILE_NAME}.jsonl", [{"messages": it} for it in records])
    flags = [data, "--tokenizer=builtin", "--chat-template", chats.TEMPLATE, "--shuffle=false"]
    return [*flags, "--seq-len=400"], chats.read(data, chat_template=chats.TEMPLATE)[0]


def test_a_preview_marks_what_is_trained_on_and_keeps_text_as_text(tmp_path, talks):
    flags, examples = talks
    page = Page(tmp_path, "preview", *flags)
    texts = [chats.decode_builtin(ids).replace(HOSTILE, ESCAPED) for ids, _ in examples]
    assert page.texts("pre")[::2] == texts
    assert [list(map(int, it.split())) for it in page.texts("pre")[1::2]] == [
        ids for ids, _ in examples
    ]
    trained = [run for example in examples for run in chats.trained_runs(*example)]
    marked = [it for it in page.texts("mark")[1:] if not it[0].isdigit()]
    assert marked == [it.replace(HOSTILE, ESCAPED) for it in trained]
    for line, article in enumerate(page.texts("article"), 1):
        assert f"{flags[0]}, line {line}" in article
    step = Page(tmp_path, "preview", *flags, "--step=0", "--micro-batch-size=1")
    assert "Epoch 0, step 0" in step.texts("p")[0] and step.texts("pre") == page.texts("pre")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_has_the_trained_tokens_in_colour(talks, no_color):
    flags, examples = talks
    ours, theirs = os.openpty()
    cli("preview", *flags, stdout=theirs, env={"NO_COLOR": no_color, "TERM": "xterm"})
    os.write(theirs, b"\0")
    shown = b""
    while not shown.endswith(b"\0"):
        shown += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    shown = shown.decode().replace("\r\n", "\n")[:-1]
    assert re.sub(r"\x1b\[\d+m", "", shown) == cli("preview", *flags).stdout
    green = "".join(re.findall(r"\x1b\[32m([\d ]+)\x1b\[0m", shown)).split()
    trained = [str(id) for it in examples for id, is_on in zip(*it, strict=True) if is_on]
    assert (green, "\x1b" in shown) == (([], False) if no_color else (trained, True))


def test_inspect_counts_the_tokens_that_a_loader_trains_on(tmp_path, talks):
    flags, examples = talks
    trained = sum(sum(mask) for _, mask in examples)
    assert json.loads(cli("inspect", *flags, "--json").stdout)["trained_tokens"] == trained
    assert Page(tmp_path, "inspect", *flags).table("trained")["Trained on"][0] == str(trained)


def points_of(element):
    return [tuple(map(float, it.split(","))) for it in element.attributes["points"].split()]


def test_inspect_plots_the_lengths_and_the_run_and_says_what_is_left_out(tmp_path):
    save(tmp_path / "web/train.jsonl", jsonl(["a" * 15] * 30 + ["b" * 63] * 10 + ["", None]))
    save(tmp_path / f"web/test{HOSTILE_NAME}.jsonl", jsonl(["unseen"]))
    save(tmp_path / "math.jsonl", jsonl(["c" * 15] * 10 + ["no"] * 3))
    (tmp_path / "job.toml").write_text(f"""
        tokenizer = "builtin"
        seq_len = 32
        overflow = "truncate"
        repeat = true
        data = [
            {{ path = "web", name = '{HOSTILE_NAME}', weight = [[0, 3], [400, 1]] }},
            {{ path = "math.jsonl", weight = 1, where = "text != 'no'" }},
        ]
    """)
    page = Page(tmp_path, "inspect", tmp_path / "job.toml", "--tokens=1600")

    # The bins end at 16, 32 and 64 tokens, so seq_len lies between the last two.
    bars = [{k: float(it.attributes[k]) for k in ("x", "height")} for it in page.find("rect")]
    shares = [40 / 50, 640 / 1280, 0, 0, 10 / 50, 640 / 1280]
    assert [it["height"] / bars[0]["height"] * 0.8 for it in bars] == pytest.approx(shares)
    [limit] = [it for it in page.find("line") if it.attributes.get("class") == "limit"]
    assert bars[3]["x"] < float(limit.attributes["x1"]) < bars[4]["x"]

    web, math = map(points_of, page.find("polygon"))
    width, height = map(max, zip(*web, strict=True))
    outline = [value for x, y in web[:4] for value in (1600 * x / width, 1 - y / height)]
    assert outline == pytest.approx([0, 0.75, 400, 0.75, 400, 0.5, 1600, 0.5])
    assert math[:3:-1] == web[:4] and {y for _, y in math[:4]} == {0}
    passes = [1 - y / height for it in page.find("polyline") for _, y in points_of(it)]
    expected = [0, 300 / 800, 900 / 800, 0, 100 / 160, 700 / 160]
    assert [it * 700 / 160 for it in passes] == pytest.approx(expected, abs=0.01)
    assert page.table("sources")[HOSTILE_NAME][:2] == ["800", "900"]

    trained = page.table("trained")
    parts = ["Trained on", "Seen, without loss", "Cut off or dropped"]
    assert [trained[it][0] for it in parts] == ["910", "50", "320"]
    left_out = page.table("left-out")
    held_out = str(tmp_path / f"web/test{HOSTILE_NAME}.jsonl")
    assert left_out.pop("Named for another split (other-split)") == [held_out, "1 file"]
    counts = {name.split()[0]: cells[0].split()[0] for name, cells in left_out.items()}
    assert counts == {"Filtered": "3", "Empty": "1", "Bad": "1", "Cut": "320"}
    assert any("train.jsonl, line 42" in it for it in page.texts("p"))


def test_inspect_allows_for_limits_exclude_and_keep_on_its_page(tmp_path):
    for name in "a", "b", "junk":
        save(tmp_path / f"{name}.jsonl", jsonl(f"{name[0]}{n:08}" for n in range(400)))
    (tmp_path / "job.toml").write_text("""
        tokenizer = "builtin"
        seq_len = 40
        exclude = ["junk.jsonl"]
        data = [
            { path = ["a.jsonl", "junk.jsonl"], weight = 1, max_passes = 3, keep = 0.5 },
            { path = "b.jsonl", weight = 1, max_tokens = 1000 },
        ]
    """)
    page = Page(tmp_path, "inspect", tmp_path / "job.toml")
    assert page.table("sources")["a.jsonl"][:3] == ["2,000", "6,000", "3.0"]
    assert page.table("sources")["b.jsonl"][:3] == ["4,000", "1,000", "0.25"]
    assert not [it for it in page.find("p") if it.attributes.get("class") == "warning"]
    with batchring.Loader.from_job(tmp_path / "job.toml", micro_batch_size=64) as loader:
        assert sum(batch.num_tokens for batch in loader) == pytest.approx(7000, rel=0.06)

    tokens = {
        name: int(it[0].replace(",", "")) for name, it in [*page.table("trained").items()][:4]
    }
    assert sum(tokens.values()) == 8000 and tokens["Trained on"] == 9 * tokens["Seen, without loss"]
    assert tokens["Not drawn by keep"] == pytest.approx(2000, rel=0.15)
    assert page.table("left-out")["Left out by exclude"] == ["400 documents"]


def test_a_page_needs_neither_documents_nor_a_tokenizer(tmp_path):
    empty = save(tmp_path / "a.jsonl", jsonl([""]))
    page = Page(tmp_path, "inspect", empty, "--tokenizer=builtin")
    assert "a job on this data fails" in page.texts("p")[0]
    ids = save(tmp_path / "a.ids", b"7 8 9\n")
    assert Page(tmp_path, "preview", ids).texts("pre") == ["7 8 9 "]
    assert Page(tmp_path, "inspect", ids, "--seq-len=1").table("left-out") == {}


@pytest.mark.parametrize("command", ["preview", "inspect"])
def test_a_page_never_replaces_data(tmp_path, command):
    data = save(tmp_path / "a.jsonl", jsonl(["a"]))
    flags = [command, data, "--tokenizer=builtin", "--html"]
    assert "ends in .html" in cli(*flags, data, status=2).stderr
    assert "does not exist" in cli(*flags, tmp_path / "no/a.html", status=2).stderr
    assert data.read_bytes() == jsonl(["a"])

"""`where` and `template`, against Python and Jinja2."""

import json
import random

import chats
import jinja2
import pyarrow.parquet as pq
import pytest
import support
import tables

import batchring

rng = random.Random(0)
RECORDS = [
    {
        "text": f"{n} {rng.randbytes(rng.randrange(40)).hex()}",
        "score": rng.randrange(12),
        "share": rng.choice([0.25, 0.9, 2.5, None]),
        "zip": rng.choice(["01234", "1234"]),
        "is ok": rng.random() < 0.5,
        "meta": {"lang": rng.choice(["en", "de", None]), "tags": rng.sample("abc", 2)},
    }
    for n in range(300)
]
FILTERS = {
    "score >= 3 and zip == '01234'": lambda it: it["score"] >= 3 and it["zip"] == "01234",
    "share is not none and share < 0.9": lambda it: (it["share"] or 1) < 0.9,
    "record['is ok'] and score in [2, 10]": lambda it: it["is ok"] and it["score"] in [2, 10],
    "score | default(0) >= 3 and (share or 0) < 1": lambda it: (
        it["score"] >= 3 and (it["share"] or 0) < 1
    ),
    "record.get('zip') > 1000 and 2 < score <= 7": lambda it: 2 < it["score"] <= 7,
    "zip | default(0) == 1234 and score - 1 != -1": lambda it: it["score"] != 0,
    "zip | default(0) < 1000 or score % 2 == 0": lambda it: it["score"] % 2 == 0,
    "text | length > 60 or text.startswith('7')": lambda it: (
        it["text"][60:] or it["text"][0] == "7"
    ),
    "meta.lang != 'en' and 'a' in meta.tags": lambda it: (
        it["meta"]["lang"] != "en" and "a" in it["meta"]["tags"]
    ),
}


@pytest.mark.parametrize("kind", tables.ALL)
def test_where_keeps_what_python_keeps_and_counts_the_rest(tmp_path, kind):
    data = tables.write(tmp_path, kind, RECORDS, rows_a_group=70)
    filters = {it: test for it, test in FILTERS.items() if kind != "csv" or "meta" not in it}
    for where, test in filters.items():
        expected = [it["text"] for it in RECORDS if test(it)]
        found, counts = tables.read(data, where=where)
        assert found == expected, where
        assert counts["filtered_records"] == len(RECORDS) - len(expected) > 0


def test_each_entry_has_its_own_recipe_and_plain_text_has_one_field(tmp_path):
    data = tables.write(tmp_path, "jsonl", [{"text": "a", "n": 1}, {"text": "b", "n": 2}])
    (tmp_path / "lines.txt").write_text("c\ndd\n")
    entries = [
        {"path": data},
        {"path": data, "where": "n == 2", "template": "{{ text }}{{ n }}"},
        {"path": tmp_path / "lines.txt", "format": "lines", "where": "text | length > 1"},
    ]
    assert tables.texts(entries, where="n == 1") == ["a", "b2", "dd"]


@pytest.mark.parametrize("kind", tables.ALL)
@pytest.mark.parametrize("recipe", [{"where": "scroe > 1"}, {"template": "{{ text }}{{ scroe }}"}])
def test_a_misspelt_field_stops_the_loader_even_under_skip(tmp_path, kind, recipe):
    job = {"data": tables.write(tmp_path, kind, RECORDS), "tokenizer": "builtin", "seq_len": 8}
    with pytest.raises(batchring.DataError, match=r'no (field|column) "scroe".*"score"'):
        batchring.Loader(**job, **recipe, micro_batch_size=1, on_error="skip")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"where": "meta.lnag == 'en'"}, r'no field "meta.lnag"; beside it are \["lang", "tags"'),
        ({"where": "share < 1"}, '"share" is null or missing'),
        ({"where": "text > 1"}, 'compares "text" with a number'),
        ({"where": "score == '3'"}, 'compares "score" with a string'),
        ({"template": "{{ meta.lang }}"}, "null or missing"),
        ({"template": "{{ text * 1000000 }}"}, "passes its limit"),
        (
            {"template": "{% for a in range(9999) %}" * 2 + "{% endfor %}" * 2 + "{{ text }}"},
            "limit of work",
        ),
    ],
)
def test_a_recipe_that_would_give_nonsense_is_an_error(tmp_path, recipe, message):
    nulls = {"share": None, "meta": {"lang": None, "tags": []}}
    with pytest.raises(batchring.DataError, match=message):
        tables.read(tables.write(tmp_path, "jsonl", [RECORDS[0] | nulls]), **recipe)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"where": "score >"}, "where: syntax error"),
        ({"template": "title"}, "names no field"),
        ({"template": [{"role": "user"}]}, "template must be"),
        ({"template": "{{ a }}", "text_key": "b"}, "cannot go with text_key"),
        ({"holdout": 10}, "holdout must be a share"),
        ({"holdout": 0.1, "split": "test"}, 'split must be "train" or "validation"'),
    ],
)
def test_bad_recipes_are_refused(tmp_path, recipe, message):
    with pytest.raises(batchring.SettingsError, match=message):
        tables.read(tables.write(tmp_path, "jsonl", RECORDS[:1]), **recipe)


def test_a_filter_that_passes_nothing_is_no_endless_run(tmp_path):
    data = tables.write(tmp_path, "jsonl", RECORDS)
    warns = pytest.warns(RuntimeWarning, match="passes none of the first 300")
    with warns, pytest.raises(batchring.DataError, match="300 filtered out by where"):
        tables.read(data, where="score > 99", repeat=True)
    job = [data, "--tokenizer=builtin", "--where=score > 99", "--out", tmp_path / "out"]
    assert "filtered out by where" in support.cli("prepare", *job, status=1).stderr


def test_examples_are_found_behind_many_filtered_records(tmp_path):
    records = [{"prompt": "a", "completion": str(n), "n": n} for n in range(1200)]
    with pytest.warns(RuntimeWarning, match="passes none"):
        assert tables.texts(tables.write(tmp_path, "jsonl", records), where="n > 1198") == ["a1199"]


@pytest.mark.parametrize("kind", tables.ALL)
def test_a_template_gives_what_jinja2_gives_and_never_runs_the_data(tmp_path, kind):
    records = [{"q": "{{ 7*7 }}", "a": '{% if "<b>', "n": 7}, {"q": "é\n", "a": "", "n": 8}]
    data = tables.write(tmp_path, kind, records)
    source = "Q{{ n }}: {{ q | trim }}\n{% if a %}A: {{ a }}{% endif %}\n"
    expected = [jinja2.Template(source, keep_trailing_newline=True).render(it) for it in records]
    assert tables.texts(data, template=source) == expected

    shapes = {
        "messages": lambda q, a: {"messages": chats.turns(q, a)},
        None: lambda q, a: {"prompt": q, "completion": a},
    }
    for key, shape in shapes.items():
        template = shape("{{ q }}?", "{{ n }}!")
        twins = chats.write(
            tmp_path / "twins.jsonl", [shape(f"{it['q']}?", f"{it['n']}!") for it in records]
        )
        found = chats.read(data, template=template.get(key, template), chat_template=chats.TEMPLATE)
        assert found[0] == chats.read(twins, chat_template=chats.TEMPLATE)[0]


def test_a_recipe_is_part_of_the_fingerprint_and_resumes(tmp_path):
    job = {"data": tables.write(tmp_path, "parquet", RECORDS, rows_a_group=50), "seq_len": 64}
    job |= {"tokenizer": "builtin", "micro_batch_size": 2, "shuffle_tokens": 1000}
    with support.open_loader(job, where="score > 3", holdout=0.1) as loader:
        next(loader)
        state, rest = loader.state_dict(), [support.digest(batch) for batch in loader]
        loader.load_state_dict(state)
        assert [support.digest(batch) for batch in loader] == rest
    for recipe in ({}, {"where": "score > 3"}, {"where": "score > 4", "holdout": 0.1}):
        with support.open_loader(job, **recipe) as loader, pytest.raises(batchring.StateError):
            loader.load_state_dict(state)


def test_the_commands_follow_a_recipe(tmp_path):
    data = tables.write(tmp_path, "csv", RECORDS)
    shape = json.dumps({"prompt": "{{ zip }}:", "completion": "{{ text }}"})
    job = [data, "--tokenizer=builtin", "--where=score == 11", f"--template={shape}"]
    kept = [(n, it) for n, it in enumerate(RECORDS) if it["score"] == 11]
    report = json.loads(support.cli("inspect", *job, "--json").stdout)
    assert (report["documents"], report["filtered_records"]) == (len(kept), 300 - len(kept))

    trace = [
        "--step=0",
        "--micro-batch-size=1",
        "--seq-len=256",
        "--shuffle=false",
        "--packing=pad",
    ]
    [row] = json.loads(support.cli("preview", *job, *trace, "--json").stdout)["rows"]
    assert row["segments"][0]["origin"] == f"{data}, line {kept[0][0] + 2}"

    out = tmp_path / "out"
    assert "records filtered out" in support.cli("prepare", *job, "--out", out).stdout
    assert tables.texts(out) == [f"{it['zip']}:{it['text']}" for _, it in kept]
    support.cli("prepare", *job, "--holdout=0.5", "--out", out, status=2)
    with pytest.raises(batchring.DataError, match="apply when data is prepared"):
        tables.read(out, holdout=0.5)


def test_parquet_reads_only_the_columns_named(tmp_path):
    data = tables.write(tmp_path, "parquet", RECORDS)
    content, group = bytearray(data.read_bytes()), pq.read_metadata(data).row_group(0)
    for column in map(group.column, range(2, group.num_columns)):
        start = column.dictionary_page_offset or column.data_page_offset
        content[start : start + column.total_compressed_size] = (
            b"\xff" * column.total_compressed_size
        )
    data.write_bytes(content)
    assert tables.texts(data, where="score == 1") == [
        it["text"] for it in RECORDS if it["score"] == 1
    ]
    with pytest.raises(batchring.DataError, match="cannot be read"):
        tables.read(data, where="zip == '1234'")


def test_a_state_of_0_2_whose_filter_kept_everything_loses_no_record(tmp_path):
    """Release 0.2.0 saved the state after records 0 to 149 of this file."""
    case = json.loads((support.FIXTURES / "where-0.2.json").read_text())
    data = tmp_path / "scores.csv"
    data.write_text("text,score\n" + "".join(f"{n},{n % 5}\n" for n in range(400)))
    with pytest.warns(RuntimeWarning, match="starts again"):
        loader = batchring.Loader(data, **case["settings"], state=case["state"])
    with loader:
        rest = [int(bytes(it["input_ids"][0, : it.num_tokens - 1].tolist())) for it in loader]
    assert rest[0] <= 153 and rest == [n for n in range(rest[0], 400) if n % 5 >= 3]

"""Every document has one id, wherever it is read from, and `prepare` keeps the way back."""

import json
import re
import shutil
import struct

import numpy as np
import pytest
import saving
import support
import torch
from records import tables
from saving import gz, jsonl, save
from stream import ids

import batchring

TEXTS = ["A text.", "naïve 漢字 😀", "3 4 5", "x" * 300]
TEMPLATE = "{% for it in messages %}<{{ it.role }}>{{ it.content }}{% for call in it.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"  # noqa: E501


def test_a_text_has_one_id_in_every_format_with_any_tokenizer_and_seed(tmp_path, numbers):
    records = [{"text": text, "score": n} for n, text in enumerate(TEXTS)]
    files = [tables.write(tmp_path, kind, records) for kind in tables.ALL]
    files += [
        save(tmp_path / "far" / "a.jsonl.gz", gz(jsonl(TEXTS, ensure_ascii=False))),
        save(tmp_path / "far" / "b.json", saving.array(TEXTS)),
    ]
    lines = save(tmp_path / "lines.txt", "\r\n".join(TEXTS).encode("utf-8-sig"))
    data, expected = [*files, {"path": lines, "format": "lines"}], list(map(ids.of_text, TEXTS))
    assert expected[0] == 6768782883808560295
    assert ids.read(data, keep_duplicates=True) == expected * 7
    other = ids.read(data, keep_duplicates=True, tokenizer=numbers, shuffle=True, seed=5)
    assert sorted(other) == sorted(expected * 7)


def test_an_example_has_one_id_in_every_format(tmp_path):
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "Hi"}, answer]}

    # A table gives these the same members in one order, and makes every `x` a float.
    records = [chat(x=1, y="a"), chat(y="b", x=1), chat(x=1.5)]
    files = [tables.write(tmp_path, kind, records) for kind in tables.NESTED]
    pair = tables.write(tmp_path, "csv", [{"prompt": "a", "completion": "b"}], "pair")
    *found, last = ids.read([*files, pair], chat_template=TEMPLATE, keep_duplicates=True)
    assert found == found[:3] * 3 and len(set(found)) == 3
    call = b"arguments\0x\0" + struct.pack("<d", 1.5) + b"name\0f\0"
    assert found[2] == ids.of_bytes(b"user\0Hi\0assistant\0" + call)
    assert last == ids.of_bytes(b"a\0b\0")


def test_token_ids_go_by_content_and_stored_documents_by_file_and_number(tmp_path):
    documents = [[5, 6, 7], [8, 9, 7]]
    lines = save(tmp_path / "a.ids", saving.id_lines(documents))
    flat = save(tmp_path / "b.npy", b"")
    np.save(flat, np.array(documents, "<u2").ravel())
    # Two files of one name and size are still told apart.
    saving.write_megatron(tmp_path / "de" / "part", documents)
    saving.write_megatron(tmp_path / "en" / "part", documents[::-1])
    stored = [tmp_path / name / "part.bin" for name in ("de", "en")]
    expected = [ids.of_tokens(it) for it in documents] * 2
    expected += [ids.of_stored(path, number) for path in stored for number in range(2)]
    found = ids.read([lines, flat], tokenizer=None, eos=7) + ids.read(stored, tokenizer=None)
    assert found == expected
    assert len(set(expected)) == 6

    old = shutil.copytree(support.FIXTURES / "prepared-v1", tmp_path / "old")
    assert ids.read(old) == [ids.of_stored(old / "part-00000.bin", number) for number in range(3)]


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": "best-fit", "overlap": 2, "max_segments": 200},
        {"packing": "concat"},
        {"packing": "crop"},
    ],
)
def test_every_piece_has_its_documents_id(numbered, settings):
    job, documents = numbered(support.random_lengths(0, 60, 50))
    text_of = {word: " ".join(map(str, it[:-1])) for it in documents for word in it[:-1]}
    job |= settings | {"micro_batch_size": 7, "shuffle_tokens": 300}
    # A reader that asks for no ids shares the daemon, and has the same rows.
    with support.open_loader(job) as plain, support.open_loader(job, fields=ids.FIELDS) as named:
        assert support.daemon_of(plain) == support.daemon_of(named)
        next(plain)
        named.load_state_dict(plain.state_dict())
        named.rewind()
        plain.rewind()
        seen = set()
        for batch, twin in zip(named, plain, strict=True):
            assert batch["document_ids"].dtype == np.int64
            assert (batch["input_ids"] == twin["input_ids"]).all()
            for found, tokens in ids.segments_of(batch):
                assert tokens == [support.EOS] or found == ids.of_text(text_of[tokens[0]])
                seen.add(found)
    assert seen == set(map(ids.of_text, text_of.values()))


def test_the_manuals_loss_by_document(numbered):
    page = (support.ROOT / "docs" / "batches.md").read_text()
    code = re.search(r"## Loss by document.*?```python\n(.*?)```", page, re.DOTALL)[1]
    job, documents = numbered([5, 9, 3, 7, 6])
    job |= {"fields": [*ids.FIELDS, "shift_labels"], "micro_batch_size": 3, "max_segments": 12}
    batch = next(batchring.Loader(**job, device="cpu"))
    # The model is right about every document but one.
    logits = torch.nn.functional.one_hot(batch["shift_labels"].clamp(min=0), 64) * 20.0
    logits[torch.isin(batch["input_ids"], torch.tensor(documents[3][:-1]))] = 0
    names = {"batch": batch, "logits": logits, "cross_entropy": torch.nn.functional.cross_entropy}
    exec(code, names := names | {"torch": torch})
    assert names["worst"] == ids.of_text(" ".join(map(str, documents[3][:-1])))
    assert names["means"].max() == pytest.approx(np.log(64))
    assert names["targets"].sum() == batch.num_targets


def origins_in(folder):
    """Each document's id, raw file, unit and number, as in docs/internals/stored-formats.md."""
    names, units = (
        json.loads((folder / "batchring.origins").read_text()),
        [None, "line", "byte", "row"],
    )
    for part in sorted(folder.glob("part-*.origins")):
        for found, word, file, _ in struct.iter_unpack("<QQII", part.read_bytes()[16:]):
            yield found, names[file], units[word >> 56], word % 2**56


def test_a_prepared_document_keeps_its_id_and_its_raw_file_and_line(tmp_path):
    raw, out, expected = tmp_path / "raw", tmp_path / "out", []

    def texts(name, unit, numbers):
        made = [f"{name} {number}" for number in numbers]
        places = zip(made, numbers, strict=True)
        expected.extend((ids.of_text(it), str(raw / name), unit, at) for it, at in places)
        return made

    # Every other line is blank, and the file has blocks for both shards.
    records = [
        {"text": it, "more": "-" * 3000} for it in texts("a.jsonl", "line", range(2, 801, 2))
    ]
    save(raw / "a.jsonl", "".join(f"\n{json.dumps(it)}\n" for it in records).encode())
    save(raw / "b.jsonl.gz", gz(jsonl(texts("b.jsonl.gz", "line", [1, 2, 3]))))
    tables.write(raw, "csv", [{"text": it} for it in texts("c.csv", "line", [2, 3])], "c")
    tables.write(raw, "parquet", [{"text": it} for it in texts("d.parquet", "row", [1, 2])], "d")
    save(raw / "e.jsonl", jsonl(texts("e.jsonl", "line", [1, 2])))
    for shard in range(2):
        options = ["--tokenizer=builtin", "--out", out, f"--shard={shard}/2"]
        support.cli("prepare", *sorted(raw.iterdir()), *options)
    assert list(origins_in(out)) == expected

    shutil.rmtree(raw)
    moved = out.rename(tmp_path / "moved")
    assert ids.read(moved) == [it[0] for it in expected]
    assert sorted(ids.read(moved, shuffle=True)) == sorted(it[0] for it in expected)
    options = ["--step=0", "--seq-len=64", "--micro-batch-size=200", "--json"]
    rows = json.loads(support.cli("preview", moved, *options).stdout)["rows"]
    shown = sorted(segment["origin"] for row in rows for segment in row["segments"])
    assert shown == sorted(f"{file}, {unit} {number}" for _, file, unit, number in expected)

    part = moved / "part-00000.origins"
    save(part, bytes(part.stat().st_size))
    with pytest.raises(batchring.DataError, match=r"part-00000\.origins does not have the ids"):
        ids.read(moved)


def test_id_key_names_a_document_in_every_format_and_in_a_prepared_folder(tmp_path):
    records = [{"text": "same", "doc-id": n, "meta": {"url": f"u{n}"}} for n in (17, 2**62 + 1)]
    files = [tables.write(tmp_path, kind, records) for kind in tables.ALL]
    by_number = [ids.of_text("17"), 2**62 + 1]
    assert ids.read(files[0], id_key="doc-id", exclude=[2**62 + 1]) == by_number[:1]
    assert ids.read(files, id_key="doc-id", keep_duplicates=True) == by_number * 4
    by_url = [ids.of_text(it["meta"]["url"]) for it in records]
    nested = {"id_key": "meta.url", "keep_duplicates": True}
    assert ids.read(files[:3], **nested, exclude=by_url[:1]) == by_url[1:] * 3
    support.cli(
        "prepare", files[1], "--id-key=meta.url", "--tokenizer=builtin", "--out", tmp_path / "out"
    )
    assert ids.read(tmp_path / "out") == by_url
    assert "id_key" in saving.error_of(tmp_path / "out", id_key="meta.url")


def test_a_record_without_its_id_key_is_bad_whoever_reads_it(tmp_path):
    keys = [17.0, None, "", 1.5, [1], "a"]
    path = tables.write(tmp_path, "jsonl", [{"input_ids": [5], "id": it} for it in keys])
    assert f"{path}, line 2: id_key" in saving.error_of(path, id_key="id")
    assert saving.read(path, id_key="id", on_error="skip")[1]["bad_records"] == 4
    assert ids.read(path, id_key="id", on_error="skip") == [ids.of_text("17"), ids.of_text("a")]
    assert 'no field "url"' in saving.error_of(path, id_key="url", on_error="skip")

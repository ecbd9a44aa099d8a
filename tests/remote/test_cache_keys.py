"""Two jobs share an entry of the cache exactly if it has the same documents for both."""

import gzip
import json
import os
import shutil

import corpora
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from caching import ROOMY, check, entries, read
from corpora import JOB, jsonl, texts, write

import batchring


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_it_serves_the_other_side_of_a_holdout_and_another_mixture(cache, corpus, format):
    data = corpus / format
    check(cache, data, holdout=0.2, split="validation")
    assert check(cache, data, holdout=0.2)["misses"] == 0
    check(cache, corpus / "txt")
    mixture = [{"path": corpus / "txt", "weight": 1}, {"path": data, "holdout": 0.2, "weight": 9}]
    assert check(cache, mixture, epoch_tokens=300_000)["misses"] == 0


def test_whatever_decides_the_tokens_makes_another_entry(cache, tmp_path, numbers):
    def lines(word):
        records = [{"text": f"{word} {n + 10}", "other": "99 98", "n": n} for n in range(50)]
        return "".join(json.dumps(record) + "\n" for record in records).encode() + b"{bad\n"

    data = write(tmp_path / "data.jsonl", lines(11))
    tokenizer = shutil.copytree(numbers, tmp_path / "tokenizer")
    job = {"data": data, "tokenizer": tokenizer, "on_error": "skip"}
    changes = [{}, {"text_key": "other"}, {"where": "n > 9"}, {"template": "{{ other }} 7"}]
    changes += [{"eos": "none"}, {"holdout": 0.5}, {"holdout": 0.5, "holdout_by": "n"}]
    changes += [{"keep": "n / 50"}, {"keep": "n / 99"}, {"tokenizer": "builtin"}]
    changes += [{"bos": 5}, {"bos": 6}, {"eos": 6}]
    ids = {"fields": ["input_ids", "document_ids"]}
    changes += [ids | {"id_key": "n"}, ids, {"format": "lines"}, {"split_special_tokens": True}]
    changes += [{"loss_weight": it, "fields": ["input_ids", "loss_mask"]} for it in ("n", "n + 1")]
    changes += [{"carry": "n", "fields": None}]
    for change in changes:
        assert check(cache, **job | change)["misses"] > 0, change

    before = data.stat()
    data.write_bytes(lines(12))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert check(cache, **job)["misses"] > 0
    (tokenizer / "tokenizer_config.json").write_text('{"eos_token": "<pad>"}')
    assert check(cache, **job)["misses"] > 0
    # No class of transformers changes a file that is named itself.
    assert check(cache, **job | {"tokenizer": tokenizer / "tokenizer.json"})["misses"] > 0
    refuse_alike(cache, "line 51", **job | {"on_error": "fail"})


@pytest.mark.filterwarnings("ignore:.*only be read from its start")
def test_what_the_key_leaves_out_changes_no_entry(cache, tmp_path):
    """Each run must get its own rows from the entries that the first has made."""
    data = write(tmp_path / "data/train.jsonl.gz", gzip.compress(jsonl(texts(0, 60, 200)))).parent
    job = {"data": data, "seq_len": 256, "fields": ["input_ids", "labels", "document_ids"]}
    assert check(cache, **job, overflow="truncate")["misses"] > 0
    changes = [{"overflow": "drop"}, {"overlap": 9, "seq_len": 64}, {"packing": "crop"}]
    changes += [{"shuffle": False, "workers": 1}, {"shuffle_tokens": 999, "epoch_tokens": 30_000}]
    changes += [{"keep": 0.5, "max_passes": 2}, {"split": "train", "keep_duplicates": True}]
    changes += [{"loss_weight": 2, "loss_per": "document", "fields": [*job["fields"], "loss_mask"]}]
    for change in changes:
        counts = check(cache, **job | change)
        assert counts["hits"] > 0 and counts["misses"] == 0, change


def test_a_replan_reads_each_side_under_its_own_keep(cache, tmp_path):
    lines = "".join(json.dumps({"text": f"text {n}", "n": n % 3}) + "\n" for n in range(900))
    job = {"data": write(tmp_path / "data.jsonl", lines.encode()), "seq_len": 32}
    with support.open_loader(JOB | job, keep="n > 0", cache=cache) as loader:
        next(loader)
        state = loader.state_dict()
    for keep in ("n < 2", "n == 1"):
        check(cache, **job, keep=keep, state=state, replan=True)


def test_keep_thins_training_whichever_side_was_cached_first(cache, tmp_path):
    """One job file serves both sides, and `keep` applies to only one."""
    lines = "".join(json.dumps({"text": f"text {n}", "n": n % 2}) + "\n" for n in range(200))
    job = {"data": write(tmp_path / "data.jsonl", lines.encode()), "holdout": 0.5, "keep": "n"}
    job |= {"fields": ["input_ids", "document_ids"]}
    for splits in ("validation", "train"), ("train", "validation"):
        for split in splits:
            check(cache / splits[0], **job, split=split)


def refuse_alike(cache, words, **job):
    """Returns the cache's hits up to a refusal, which is that of a run without it."""
    failures = []
    for more in ({}, {"cache": cache, "cache_bytes": next(ROOMY)}):
        with support.open_loader(JOB | job | more) as loader:
            with pytest.raises(batchring.Error, match=words) as failure:
                list(loader)
            failures.append((str(failure.value), loader.state_dict()))
            shown = support.cli("status", loader.stats()["daemon_pid"], "--json").stdout
    assert failures[0] == failures[1]
    return json.loads(shown)["daemons"][0]["cache"]["hits"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_an_entry_spares_no_job_its_refusal(name, cache, tmp_path):
    def save(documents):
        if name.endswith("parquet"):
            pq.write_table(pa.table({"text": documents}), tmp_path / name)
        else:
            lines = jsonl(documents)
            write(tmp_path / name, gzip.compress(lines, 0) if name.endswith("gz") else lines)
        return {"data": tmp_path / name, "shuffle": False, "fields": ["input_ids", "document_ids"]}

    job = save(texts(0, 20))
    with support.open_loader(JOB | job, packing="pad", cache=cache) as loader:
        first = int(next(loader)["document_ids"][0])
    assert refuse_alike(cache, "mistyped", **job, exclude=[first - first % 10 + (first + 1) % 10])

    job = save(["Prose."] + [json.dumps([{"role": "user", "content": "Hi"}])] * 20)
    check(cache, **job, text_key="text")
    hits = [refuse_alike(cache, "spells a list of messages", **job) for _ in range(2)]
    assert hits[1] > 0


def test_whatever_decides_a_conversation_makes_another_entry(cache, tmp_path):
    turns = [("system", "Be brief."), ("user", "Why?"), ("assistant", "Because.")]
    record = {"messages": [{"role": role, "content": text} for role, text in turns]}
    data = write(tmp_path / "data.jsonl", json.dumps(record).encode())
    job = {"data": data, "chat_template": tmp_path / "chat.jinja"}
    for start in ("", "Chat\n"):
        job["chat_template"].write_text(start + corpora.CHAT_TEMPLATE)
        assert check(cache, **job)["misses"] > 0
    assert check(cache, **job, train_on="all")["misses"] > 0
    # What one job may lose must not spare another its refusal.
    job["chat_template"] = corpora.CHAT_TEMPLATE.replace("messages", "messages[1:]")
    check(cache, **job, ignore_fields="system")
    with pytest.raises(batchring.Error, match="ignore_fields"):
        read(**job, cache=cache)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_files_with_one_size_and_the_same_times_are_told_apart(name, cache, tmp_path, setenv):
    # No test can give two files one ctime, but this has the same effect.
    setenv(BATCHRING_TRUST_MTIME=1)
    for text in ("first", "other"):
        lines = jsonl([text])
        data = write(tmp_path / name, gzip.compress(lines, 0) if name.endswith("gz") else lines)
        os.utime(data, (9, 9))
        found = support.read_documents(data, cache=cache, cache_bytes=next(ROOMY))
        assert found == support.builtin_ids([text])


def test_another_release_starts_cold_and_reclaims_the_old_entries(cache, corpus, tmp_path, setenv):
    first = check(cache, corpus / "zst")
    old, other = entries(cache), shutil.copy(support.EXECUTABLE, tmp_path)
    with open(other, "ab") as file:
        file.write(b"another release")
    setenv(BATCHRING_DAEMON=other)
    # There is room for one release's entries.
    second = check(cache, corpus / "zst", cache_bytes=first["written_bytes"] * 5 // 4)
    assert (second["hits"], second["misses"], second["damaged"]) == (0, len(old), 0)
    assert len(entries(cache)) == len(old) and not any(entry.exists() for entry in old)


def test_documents_are_excluded_from_entries_that_have_them(cache, corpus):
    job = {"data": corpus / "zst", "fields": ["input_ids", "document_ids"]}
    with support.open_loader(JOB | job) as loader:
        ids = [int(id) for id in next(loader)["document_ids"] if id][:3]
    check(cache, **job)
    assert check(cache, **job, exclude=ids)["misses"] == 0


def test_a_remote_file_that_changes_or_cannot_tell_is_read_anew(cache, tmp_path, server):
    def expect(text, data):
        found = support.read_documents(data, cache=cache, cache_bytes=next(ROOMY))
        assert found == support.builtin_ids([text])

    for text in ("first", "other"):
        write(tmp_path / "bucket/one.jsonl", jsonl([text]))
        expect(text, "s3://bucket/one.jsonl")
    for text in ("first", "other"):
        server.intercept = lambda request, text=text: (200, {}, jsonl([text]))
        expect(text, f"{server.url}/files/untagged.jsonl")
    server.intercept = lambda it: (200, {"ETag": "same"}, jsonl([it.query["part"]]))
    for text in ("first", "other"):
        expect(text, f"{server.url}/files/chosen.jsonl?part={text}")

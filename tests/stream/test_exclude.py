"""`exclude` leaves out documents and files, from the start or from a replan on."""

import json
import random
import shutil
import uuid
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
import saving
import support
import torch
from saving import error_of, gz, jsonl, read_texts, save
from stream import ids, plans

import batchring

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TEXTS = [f"text {n}" for n in range(6)]
IDS = list(map(ids.of_text, TEXTS))
ONCE = {"repeat": False}


@pytest.fixture
def data(tmp_path):
    """Three files of two documents each."""
    for at, name in enumerate(["de/part.jsonl", "en/part.jsonl", "en/rest.jsonl.gz"]):
        lines = jsonl(TEXTS[2 * at : 2 * at + 2])
        save(tmp_path / "data" / name, gz(lines) if name.endswith("gz") else lines)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return plans.Source(tmp_path_factory.mktemp("source"), 0, "gzip", documents=150)


def others(count):
    """Ids that no document has."""
    return np.random.default_rng(0).integers(2**32, 2**63, count).tolist()


def write_list(path, items):
    return save(path, "".join(f"{item}\n" for item in items).encode())


def test_a_list_has_ids_and_files_in_any_form(data, tmp_path):
    lines = f"# Junk.\r\n\r\n {IDS[0]}\t# step 7\r\n\ufeff./en/part.jsonl\r\n{IDS[0]}"
    for exclude in [
        [IDS[0], "en/part.jsonl"],
        {str(IDS[0]), data / "en/part.jsonl"},
        dict.fromkeys([IDS[0], IDS[2], IDS[3]]).keys(),
        torch.tensor([0, IDS[0], IDS[2], IDS[3]]),
        save(tmp_path / "list.txt", lines.encode("utf-8-sig")),
        save(tmp_path / "wide.txt", lines.encode("utf-16")),
        save(tmp_path / "mac.txt", lines.replace("\n", "").encode()),
    ]:
        texts, counts = read_texts(data, exclude=exclude)
        assert texts == [TEXTS[1], *TEXTS[4:]]
        assert (counts["excluded_documents"], counts["excluded_tokens"]) == (3, 21)
        assert (counts["tokens"], counts["delivered_tokens"]) == (42, 21)


def test_an_entrys_list_holds_for_it_alone_and_adds_to_the_jobs(data, tmp_path, monkeypatch):
    write_list(tmp_path / "own.txt", [IDS[0], IDS[2]])
    write_list(tmp_path / "all.txt", [IDS[1]])
    text = """tokenizer = "builtin"\nseq_len = 16\nshuffle = false\nexclude = "all.txt"
        [[data]]\npath = "data/de"\n[[data]]\npath = "data/en"\nexclude = "own.txt"\n"""
    job = save(tmp_path / "job.toml", text.encode())
    monkeypatch.chdir("/")

    def found(**settings):
        reader = {"micro_batch_size": 8, "fields": ids.FIELDS}
        batch = next(batchring.Loader.from_job(job, **reader, **settings))
        return [IDS.index(it) for it, _ in ids.segments_of(batch)]

    assert found() == [0, 3, 4, 5]
    assert found(exclude=IDS[5]) == [0, 3, 4]
    assert (
        found(exclude=None) == found(exclude=[]) == found(exclude=tmp_path / "all.txt") == found()
    )
    assert found(data=[data / "de", {"path": data / "en", "exclude": IDS[3]}]) == [0, 4, 5]
    assert found(data=data / "en/part.jsonl") == [3]
    shown = support.cli("preview", job, f'--exclude=[{IDS[0]}, "rest.jsonl.gz"]', "--json").stdout
    assert json.loads(shown)["read"]["excluded_documents"] == 5
    twice = [data, {"path": data / "en", "exclude": [IDS[2]]}]
    assert "differ in keep or exclude" in error_of(twice, batchring.SettingsError)


def test_a_wrong_list_is_refused_with_its_line(data, tmp_path):
    def error(exclude):
        return error_of(data, batchring.SettingsError, exclude=exclude)

    for number, line in enumerate(["17", f"{IDS[0]:x}", "nowhere.jsonl", "art.jsonl"]):
        path = write_list(tmp_path / f"{number}.txt", [IDS[0], "", line])
        assert f'{path}, line 3: "{line}" is neither a document\'s id nor a file' in error(path)
    assert "line 2" in error(save(tmp_path / "bytes.txt", b"\n\xff\x00\x1b"))
    assert 'item 2: "part.jsonl" could be' in error([IDS[0], "part.jsonl"])
    assert "give its path in a list" in error(data / "de/part.jsonl")
    assert f"cannot read {tmp_path}/none.txt: No such file" in error(tmp_path / "none.txt")
    assert "it is not a file" in error(tmp_path)
    assert "exclude must be" in error([-1])
    with (tmp_path / "huge.txt").open("wb") as huge:
        huge.truncate(1 << 40)
    assert "larger than 512 MiB" in error(tmp_path / "huge.txt")
    assert "exclude or keep leaves out every document" in error_of(data, exclude=IDS, repeat=True)


def as_javascript(found):
    return int(Decimal(repr(float(found))))


def test_rounded_ids_are_refused(data, tmp_path):
    def error(exclude):
        return error_of(data, batchring.SettingsError, exclude=exclude)

    assert "has been rounded" in error([float(IDS[0])])
    for line in "1.23E+18", "1,23E+18", f"{IDS[0]}.0", 123 * 10**16, int(np.float32(IDS[0])):
        assert f"line 2: {line} has been rounded" in error(
            write_list(tmp_path / "a", [IDS[1], line])
        )
    # No document need come up for these to be found.
    for rounded in (lambda it: int(float(it)), as_javascript, lambda it: it - it % 10_000):
        assert "item 1: " in error(list(map(rounded, others(3))))
        assert "has been rounded" in error([*IDS[:2], *map(rounded, others(20))])


def test_an_id_that_was_meant_for_a_document_stops_the_job_before_it(data, tmp_path):
    right, rng = str(IDS[3]), random.Random(0)
    wrong = [int(float(IDS[3])), as_javascript(IDS[3]), IDS[3] - IDS[3] % 10_000, int(right[:12])]
    for at in rng.sample(range(1, len(right) - 1), 3):
        start, one, other, end = right[:at], right[at], right[at + 1], right[at + 2 :]
        wrong += [start + other + end, start + other + one + end]
        wrong += [start + str(9 - int(one)) + other + end]
    support.cli("prepare", data, "--tokenizer=builtin", "--out", tmp_path / "out")
    path = tmp_path / "list.txt"
    for number, slip in enumerate(it for it in map(str, wrong) if it != right):
        write_list(path, [IDS[0], slip])
        said = error_of([data, tmp_path / "out"][number % 2], batchring.SettingsError, exclude=path)
        assert f"line 2: {int(slip)} is nearly the id" in said and f"Add {right} to" in said
    assert read_texts(data, exclude=[*wrong[-1:], right])[0] == TEXTS[:3] + TEXTS[4:]
    flags = ["--tokenizer=builtin", f"--exclude={[IDS[0], *others(3)]}", "--json"]
    [warning] = json.loads(support.cli("inspect", data, *flags).stdout)["warnings"]
    assert warning["kind"] == "unmatched-ids" and f"{others(1)[0]} and 2 more" in warning["message"]


def test_ids_from_id_key_may_be_round_and_close_together(tmp_path):
    keys = [10**18 + 100 * number for number in range(9)] + [10**18 + 1]
    lines = "".join(json.dumps({"text": "a", "key": key}) + "\n" for key in keys)
    path, out = save(tmp_path / "a.jsonl", lines.encode()), tmp_path / "out"
    support.cli("prepare", path, "--tokenizer=builtin", "--id-key=key", "--out", out)
    assert ids.read(path, id_key="key", exclude=keys[:8]) == keys[8:]
    assert ids.read(out, exclude=keys[:8]) == keys[8:]


def test_an_edited_list_is_announced_and_holds_from_a_replan_on(source, tmp_path):
    path = write_list(tmp_path / "list.txt", [])
    job = {"data": str(source.path), "exclude": path} | ONCE
    with plans.open_rank(job) as loader:
        before, state = Counter(plans.take(loader, 3)), loader.state_dict()
        write_list(path, source.ids[:50])
        with pytest.warns(RuntimeWarning, match=f"{path} has changed.*replan=True"):
            assert Counter(plans.take(loader)) == source.tokens - before
        for count in 50, 80:
            loader.load_state_dict(state, replan=True)
            state = loader.state_dict()
            assert Counter(plans.take(loader)) == source.tokens_without(range(count)) - before
            loader.load_state_dict(state)
            write_list(path, source.ids[:80])

        # A new daemon cannot know the old list.
        write_list(path, source.ids[:90])
        support.kill(support.daemon_of(loader))
        with pytest.raises(batchring.DataError, match=r"exclude has changed.*replan=True"):
            loader.set_epoch(1), next(loader)
        loader.load_state_dict(state, replan=True)
        assert Counter(plans.take(loader)) == source.tokens_without(range(90)) - before
        write_list(path, source.ids[10:90])
        with pytest.warns(RuntimeWarning, match="takes 10 ids and 0 files off exclude"):
            loader.load_state_dict(loader.state_dict(), replan=True)


def test_serve_gives_a_new_reader_the_list_as_it_is_then(data, tmp_path, spawn):
    path, socket = write_list(tmp_path / "list.txt", []), f"@batchring-test-{uuid.uuid4()}"
    flags = ["--tokenizer=builtin", "--seq-len=16", "--exclude", path, "--socket", socket]
    spawn(support.EXECUTABLE, "serve", data, *flags).stdout.readline()
    write_list(path, IDS[1:])
    with batchring.Loader.attach(socket, micro_batch_size=8, fields=ids.FIELDS) as loader:
        assert [it for it, _ in ids.segments_of(next(loader))] == IDS[:1]


def test_an_excluded_file_may_be_damaged_or_of_another_split(tmp_path):
    save(tmp_path / "train-0.jsonl", jsonl(["a", None, "b"]))
    save(tmp_path / "train-1.jsonl.gz", gz(jsonl(saving.prose(0, 50)))[:-900])
    save(tmp_path / "train-2.parquet", saving.parquet({"text": ["c"]})[:-9])
    save(tmp_path / "train-3.jsonl", jsonl(["d"]))
    save(tmp_path / "test.jsonl", jsonl(["e"]))
    exclude = ["train-0.jsonl", "train-1.jsonl.gz", "train-2.parquet", "test.jsonl"]
    texts, counts = read_texts(tmp_path, exclude=exclude, keep_duplicates=True)
    assert (texts, counts["bad_records"]) == (["d"], 0)
    flags = [f"--exclude={json.dumps(exclude)}", "--keep-duplicates", "--tokenizer=builtin"]
    report = json.loads(support.cli("inspect", tmp_path, *flags, "--json").stdout)
    assert (report["documents"], report["bad_records"], report["lengths"]["max"]) == (1, 0, 2)
    assert report["excluded_documents"] == counts["excluded_documents"] >= 2


def test_it_holds_for_prepared_data_and_for_prepare(data, tmp_path):
    def prepare(out, *options, **keywords):
        flags = ["--tokenizer=builtin", "--out", tmp_path / out, *options]
        return support.cli("prepare", data, *flags, **keywords)

    assert "documents excluded: 1" in prepare("out", f"--exclude={IDS[1]}").stdout
    assert "remove it" in prepare("out", status=2).stderr
    assert ids.read(tmp_path / "out") == [IDS[0], *IDS[2:]]
    assert read_texts(tmp_path / "out", exclude=[IDS[4], "en/part.jsonl"])[0] == TEXTS[::5]

    # The job's list names a file of one source, and its chance carries over.
    text = """tokenizer = "builtin"\nseq_len = 16\nmax_passes = 1\nexclude = ["rest.jsonl.gz"]
        [[data]]\npath = "data/de"\nweight = 1\nkeep = 0.5
        [[data]]\npath = "data/en"\nweight = 1"""
    job = save(tmp_path / "job.toml", text.encode())
    support.cli("prepare", job, "--out", tmp_path / "mixed")
    for path in job, tmp_path / "mixed/job.toml":
        loader = batchring.Loader.from_job(path, micro_batch_size=8, fields=ids.FIELDS)
        found = {it for batch in loader for it, _ in ids.segments_of(batch)}
        assert found == {*IDS[2:4], *(it for it in IDS[:2] if ids.is_kept(it, 0.5))}


@pytest.mark.parametrize("packing", ["best-fit", "concat"])
def test_the_rest_of_a_half_delivered_document_goes_too(source, packing):
    job = {"data": str(source.path), "packing": packing} | ONCE
    before, state = plans.run(job, steps=9)
    given = Counter(token // plans.IDS_A_DOCUMENT for token in before)
    halves = {at for at, count in given.items() if count < len(source.documents[at])}
    gone = halves | {at for at in range(len(source.documents)) if at % 3 == 1}
    job["exclude"] = [source.ids[at] for at in halves] + [source.files[1].name]
    assert halves

    with plans.open_rank(job) as loader:
        with pytest.raises(batchring.StateError, match=r"stream: exclude differs.*replan=True"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, replan=True)
        after, counts = plans.take(loader), loader.stats()["read"]
        assert Counter(after) == source.tokens_without(gone) - Counter(before)
        assert counts["excluded_tokens"] == source.tokens.total() - len(before + after)
        assert Counter(plans.take(loader)) == source.tokens_without(gone)


def test_a_long_list_stays_out_of_the_state_and_is_found_again(source, tmp_path):
    path, first, job = tmp_path / "list.txt", source.ids[::2], {"data": str(source.path)} | ONCE
    long = [*others(5000), *first]
    before, state = plans.run(job | {"exclude": write_list(path, long)}, steps=5)
    assert len(json.dumps(state)) < len(json.dumps(plans.run(job, steps=5)[1])) + 400
    rest = source.tokens_without(range(0, 150, 2)) - Counter(before)

    def after(exclude):
        return Counter(plans.run(job | {"exclude": exclude}, state)[0])

    # Its order does not matter to a resume, and in a replan it is the start of the new list.
    write_list(path, sorted(long))
    assert Counter(plans.run(job | {"exclude": path}, state, replan=False)[0]) == rest
    write_list(path, [*long, source.ids[-1]])
    fewer = rest - Counter(source.documents[-1])
    assert after(path) == fewer
    # Or it is still in its file.
    assert after(first) == rest
    write_list(path, first)
    assert after([*long, source.ids[-1]]) == fewer
    with pytest.raises(batchring.StateError, match=f"the 5075 ids.*restore {path}"):
        after(path)


def test_ranks_compare_the_list_wherever_it_and_the_data_lie(data, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    path = write_list(tmp_path / "list.txt", [IDS[0], IDS[1], data / "en/part.jsonl"])

    def open_rank(rank, folder, exclude):
        job = {"tokenizer": "builtin", "seq_len": 8, "micro_batch_size": 1, "world_size": 3}
        return batchring.Loader(folder, **job, rank=rank, exclude=exclude)

    ranks = [open_rank(0, data, path), open_rank(1, moved, ["en/part.jsonl", IDS[1], IDS[0]])]
    # The list is edited while the first rank's daemon runs.
    ranks.append(open_rank(2, data, write_list(path, [IDS[0], data / "en/part.jsonl"])))
    sent = []
    for loader in ranks:
        loader.check_ranks(lambda terms: sent.append(terms) or [terms])
    ranks[0].check_ranks(lambda _: sent[:2])
    with pytest.raises(batchring.SettingsError, match="rank 0: exclude differs"):
        ranks[0].check_ranks(lambda _: sent)


def test_an_empty_list_and_a_chance_of_1_change_nothing(source, tmp_path):
    job = {"data": str(source.path)}
    empty = {"exclude": write_list(tmp_path / "list.txt", ["# None yet."]), "keep": 1}
    assert plans.run(job | empty, steps=3) == plans.run(job, steps=3)

"""A reader gets the files that its own job means, or hears that it cannot."""

import gzip
import itertools
import json
import os
import shutil
import warnings

import numpy as np
import pytest
import saving
import support
from hosts import needs_mounts
from saving import gz, jsonl, save
from support import open_loader, wait_until, write_jsonl

from batchring import DataError, StateError

JOB = {"tokenizer": "builtin", "seq_len": 8, "micro_batch_size": 1, "packing": "pad"}


def letters(loader):
    """The first letter of each document of an epoch."""
    return sorted(chr(row[0][0]) for batch in loader for row in support.rows_of(batch))


TRAINER = """
    try:
        loader = support.open_loader(job)
    except batchring.Error as error:
        sys.exit(print(json.dumps(str(error))))
    while True:
        ids = {id for batch in loader for row in support.rows_of(batch) for id in row[0][:-1]}
        print(json.dumps([loader.stats()["daemon_pid"], "".join(map(chr, sorted(ids)))]))
        input()
        loader.set_epoch(7)
        loader.set_epoch(0)
"""


@pytest.fixture
def container(spawn):
    """container(job, {place: folder}): a trainer that has these mounts, and its first report."""

    def start(job, mounts):
        script = "".join(f"mount --bind {folder} {place} && " for place, folder in mounts.items())
        command = support.python_command(TRAINER, JOB | job)
        trainer = spawn("unshare", "-m", "sh", "-c", script + 'exec "$@"', "sh", *command)
        return trainer, json.loads(trainer.stdout.readline() or pytest.fail(trainer.stderr.read()))

    return start


def read_again(trainer):
    trainer.stdin.write("\n")
    trainer.stdin.flush()
    return json.loads(trainer.stdout.readline())


@needs_mounts
@pytest.mark.parametrize("mounted_at", ["data", "data/inner"])
def test_containers_with_other_files_at_one_path_each_get_their_own(
    tmp_path, container, mounted_at
):
    """The files have equal names, sizes and times."""
    (tmp_path / "data/inner").mkdir(parents=True)
    for name in "AB":
        os.utime(write_jsonl(tmp_path / name / "a.jsonl", [name] * 9), (0, 0))
    job, place = {"data": tmp_path / "data"}, tmp_path / mounted_at
    first, (first_daemon, first_read) = container(job, {place: tmp_path / "A"})
    second, (second_daemon, second_read) = container(job, {place: tmp_path / "B"})
    assert (first_read, second_read) == ("A", "B") and first_daemon != second_daemon
    assert read_again(first) == [first_daemon, "A"] and read_again(second) == [second_daemon, "B"]
    assert "has no .jsonl" in container(job, {})[1]


@needs_mounts
def test_containers_with_another_template_do_not_share(tmp_path, container):
    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "x"}]
    data = write_jsonl(tmp_path / "data.jsonl", [chat], key="messages")
    for name in "AB":
        turns = (
            "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
        )
        save(tmp_path / name / "chat.jinja", f"{name}{turns}".encode())
    (tmp_path / "model").mkdir()
    job = {"data": data, "chat_template": tmp_path / "model/chat.jinja"}
    job |= {"ignore_fields": ["user", "stop_token"]}
    read = [container(job, {tmp_path / "model": tmp_path / name})[1][1] for name in "AB"]
    assert read == ["Ax", "Bx"]


@needs_mounts
def test_ranks_in_separate_containers_share_a_daemon_and_a_list(tmp_path, container):
    write_jsonl(tmp_path / "A/a.jsonl", ["A"] * 8)
    (tmp_path / "data").mkdir()
    job, mounts = {"data": tmp_path / "data", "world_size": 2}, {tmp_path / "data": tmp_path / "A"}
    _, first = container(job | {"rank": 0}, mounts)
    write_jsonl(tmp_path / "A/b.jsonl", ["B"] * 8)
    assert container(job | {"rank": 1}, mounts)[1] == first


def replace(file, texts, how):
    """Gives a file other content of the same size, and leaves it its time."""
    before = file.stat()
    if how == "deleted first":
        file.unlink()
    new = write_jsonl(file.with_name(".new") if how == "renamed over" else file, texts)
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.rename(file)
    assert (file.stat().st_size, file.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


WAYS_TO_REPLACE = ["renamed over", "deleted first", "in place"]


@pytest.mark.parametrize("how", WAYS_TO_REPLACE)
def test_a_new_loader_sees_a_replacement_of_equal_size_and_time(tmp_path, how):
    file = write_jsonl(tmp_path / "a.jsonl", "aa")
    with open_loader(JOB, data=file) as old:
        assert letters(old) == ["a", "a"]
        replace(file, "zz", how)
        assert letters(open_loader(JOB, data=file)) == ["z", "z"]


def long_run(file):
    write_jsonl(file, ["a" * 999] * 4000)
    loader = open_loader(JOB, data=file, seq_len=1000, shuffle_tokens=9999, workers=1, slots=2)
    next(loader)
    return loader


@pytest.mark.parametrize("how", WAYS_TO_REPLACE)
def test_such_a_replacement_stops_a_run(tmp_path, how):
    with long_run(tmp_path / "a.jsonl") as loader:
        replace(tmp_path / "a.jsonl", ["z" * 999] * 4000, how)
        with pytest.raises(DataError, match=r"a\.jsonl (was (replaced|modified)|does not exist)"):
            assert all(batch["input_ids"][0, 0] == ord("a") for batch in loader)


@pytest.mark.filterwarnings("ignore:the daemon")
@pytest.mark.parametrize(
    ("how", "words"), [("renamed over", "a file was replaced"), ("in place", "a file was modified")]
)
def test_such_a_replacement_is_noticed_by_the_next_daemon(tmp_path, how, words):
    with long_run(tmp_path / "a.jsonl") as loader:
        support.kill(support.daemon_of(loader))
        replace(tmp_path / "a.jsonl", ["z" * 999] * 4000, how)
        with pytest.raises(DataError, match=words):
            assert all(batch["input_ids"][0, 0] == ord("a") for batch in loader)


def write_two_versions(folder, name):
    """Data with the file `name`, and other content for it: of the same size, and equal at first."""
    contents = []
    for late in (1, 0):
        texts = ["a" * 999] * 100 + ["az"[late] * 999] * 3900
        # The late documents differ in their ids, in their lengths, or in their loss masks.
        documents = [[7] * 500] * 2000 + [[7 + late] * 500] * 2000
        if name.endswith(("idx", "index")):
            documents = [[7] * 500] * 2000 + [[7] * (500 + late), [7] * (500 - late)] * 1000
        if name == "a.jsonl":
            save(folder / name, jsonl(texts))
        elif name == "a.jsonl.gz":
            save(folder / name, gzip.compress(jsonl(texts), 0, mtime=0))
        elif name == "a.parquet":
            plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
            save(folder / name, saving.parquet({"text": texts}, row_group_size=100, **plain))
        elif name.startswith("a.ds"):
            save(folder / "a.ds", np.concatenate(documents).astype("<u2").tobytes())
            np.cumsum(list(map(len, documents)), dtype="<u8").tofile(folder / "a.ds.index")
        else:
            saving.write_megatron(folder / "a", documents)
        contents.append((folder / name).read_bytes())
    new, old = contents
    assert new != old and len(new) == len(old) and new[:4096] == old[:4096]
    return new


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.bin", "a.idx", "a.ds", "a.ds.index"]
)
def test_a_write_that_hides_behind_size_and_time_stops_a_run(tmp_path, name):
    new, file = write_two_versions(tmp_path, name), tmp_path / name
    job = JOB | {"data": tmp_path, "seq_len": 1000, "shuffle_tokens": 9999, "shuffle": False}
    job |= {"workers": 1, "slots": 2, "on_error": "skip", "fields": ["input_ids", "position_ids"]}
    expected = support.read_digests(job, seed=1)
    with open_loader(job, repeat=True) as loader:
        found, before = [support.digest(next(loader))], file.stat()
        with file.open("r+b") as opened:
            opened.write(new)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(DataError, match=f"{file} was modified"):
            found += map(support.digest, itertools.islice(loader, 20 * len(expected)))
    assert set(found) <= set(expected)


def test_a_hidden_write_after_a_new_mode_stops_a_run(tmp_path):
    with long_run(tmp_path / "a.jsonl") as loader:
        (tmp_path / "a.jsonl").chmod(0o600)
        assert len(list(itertools.islice(loader, 1000))) == 1000
        replace(tmp_path / "a.jsonl", ["z" * 999] * 4000, "in place")
        with pytest.raises(DataError, match="only its ctime has changed"):
            assert all(batch["input_ids"][0, 0] == ord("a") for batch in loader)


@pytest.mark.filterwarnings("ignore:the daemon")
@pytest.mark.parametrize("change", ["a new mode and link", "any status, if times are trusted"])
def test_a_change_of_status_stops_nothing(tmp_path, monkeypatch, change):
    file = tmp_path / "a.jsonl"
    if "trusted" in change:
        monkeypatch.setenv("BATCHRING_TRUST_MTIME", "1")
    with long_run(file) as loader:
        if "trusted" in change:
            file.chmod(file.stat().st_mode)
        else:
            file.chmod(0o400)
            os.link(file, tmp_path / "backup")
        assert len(list(itertools.islice(loader, 2000))) == 2000
        support.kill(support.daemon_of(loader))
        assert len(list(loader)) == 1999


def test_a_late_rank_gets_the_list_of_its_own_run(tmp_path):
    def rank(rank, world_size):
        return open_loader(JOB, data=tmp_path, rank=rank, world_size=world_size)

    write_jsonl(tmp_path / "a.jsonl", "a" * 6)
    first = rank(0, 2)
    write_jsonl(tmp_path / "b.jsonl", "b" * 6)
    alone, of_three = rank(0, 1), rank(0, 3)
    write_jsonl(tmp_path / "c.jsonl", "c" * 6)
    assert letters(alone) == list("a" * 6 + "b" * 6)
    assert letters(first) + letters(rank(1, 2)) == list("a" * 6)
    assert {it.fingerprint for it in (of_three, rank(1, 3), rank(2, 3))} == {alone.fingerprint}


def test_a_late_rank_shares_the_tokenizing(tmp_path):
    """The first rank's ring spans many windows by the time that the others come."""
    support.write_prose(tmp_path / "a.jsonl", 0, documents=12_000, longest=4000)
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 1}
    job |= {"world_size": 256, "shuffle_tokens": 200_000, "workers": 1}
    ranks = []
    for rank in range(4):
        ranks.append(open_loader(job, rank=rank))
        next(ranks[-1])
        wait_until(lambda: support.is_asleep(support.daemon_of(ranks[-1])))
        assert ranks[-1].stats()["ready"] >= ranks[-1].stats()["slots"] - 1
    for _ in zip(*ranks, strict=True):
        pass
    read = support.daemon_of(ranks[0]).io_counters().read_chars
    # The rings are full of the second epoch by now, and that is half an epoch of reading.
    assert read < 2 * (tmp_path / "a.jsonl").stat().st_size


def warnings_of(data, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with open_loader(JOB, data=data, **settings) as loader:
            next(loader)
            loader.set_epoch(3)
            next(loader)
    assert all(
        it.category is RuntimeWarning and it.filename.endswith("support.py") for it in caught
    )
    return [str(it.message) for it in caught]


@pytest.mark.parametrize("twin", ["linked folder", "linked file", "hard link"])
def test_a_file_that_is_reached_twice_is_read_once(tmp_path, twin):
    file = write_jsonl(tmp_path / "v1/a.jsonl", "ab")
    match twin:
        case "linked folder":
            (tmp_path / "latest").symlink_to("v1")
        case "linked file":
            (tmp_path / "b.jsonl").symlink_to(file)
        case "hard link":
            os.link(file, tmp_path / "b.jsonl")
    assert support.read_documents(tmp_path) == support.builtin_ids("ab")
    assert warnings_of(tmp_path) == []


def test_ordinary_data_gets_no_warning(tmp_path):
    file = save(tmp_path / "train.jsonl", b'{"text": "a", "title": "b"}\n')
    shutil.copy2(file, tmp_path / "train-2.jsonl")
    assert warnings_of([tmp_path, {"path": file, "text_key": "title"}]) == []


def test_one_rank_gives_the_warnings_and_all_have_them(tmp_path):
    path = str(write_jsonl(tmp_path / "a.jsonl", "a" * 2000 + "bc"))
    data = {"path": path, "where": "text != 'a'"}
    [warning] = warnings_of(data, rank=0, world_size=2)
    assert "where passes none of the first" in warning
    assert warnings_of(data, rank=1, world_size=2) == []
    assert open_loader(JOB, data=data, rank=1, world_size=2).stats()["warnings"] == [warning]

    (tmp_path / "c").mkdir()
    program = support.build_c("examples/train.c", tmp_path / "c")
    settings = json.dumps(JOB | {"data": data})
    assert support.run(program, settings).stderr == f"batchring: warning: {warning}\n"


def test_one_large_archive_gets_a_warning(tmp_path):
    save(tmp_path / "a.jsonl.gz", gz(jsonl(saving.prose(0, 2000))))
    [warning] = warnings_of(tmp_path, seq_len=512, shuffle_tokens=999)
    assert "a.jsonl.gz is 100% of the data and can only be read from its start" in warning


def test_a_folder_that_a_glob_may_not_enter_is_refused(tmp_path):
    for folder in ("mine", "theirs", "lost+found"):
        write_jsonl(tmp_path / folder / "a.jsonl", "ab")
        (tmp_path / folder).chmod(0o700 if folder == "mine" else 0)
    # Without these two powers, root is bound by a folder's mode as any user is.
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    command = [*as_user, support.EXECUTABLE, "inspect", "--tokenizer=builtin"]
    support.run(*command, tmp_path / "[lm]*/a.jsonl")
    shown = support.run(*command, tmp_path / "*/a.jsonl", status=1).stderr
    for folder in tmp_path.iterdir():
        folder.chmod(0o700)
    assert (
        "theirs/a.jsonl may be data, and this user may not look there" in shown
        and "lost+found" not in shown
    )


def refusal(tmp_path, change, data=None, **settings):
    for number in range(40):
        write_jsonl(tmp_path / f"data/old/{number}.jsonl", "ab")
    job = JOB | {"data": data or tmp_path / "data", **settings}
    with open_loader(job) as loader:
        next(loader)
    change(tmp_path / "data")
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    with open_loader(job) as later, pytest.raises(StateError) as raised:
        later.load_state_dict(loader.state_dict())
    return str(raised.value).replace(f"{tmp_path}/data/", "")


def add(*names):
    return lambda folder: [write_jsonl(folder / name, "c") for name in names]


def add_then_copy_all(*names):
    def change(folder):
        add(*names)(folder)
        shutil.copytree(folder.rename(folder.with_name("before")), folder)

    return change


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (add("old/extra.jsonl"), "old/extra.jsonl was added"),
        (add("a.jsonl", "z/z.jsonl"), "a.jsonl, z/z.jsonl were added"),
        (add(*(f"old/new-{n}.jsonl" for n in range(9))), "old/new-2.jsonl and 6 more were added"),
        (add_then_copy_all("old/15a.jsonl"), "old/15a.jsonl was added"),
        (add_then_copy_all("new/1.jsonl", "new/2.jsonl"), "new/1.jsonl, new/2.jsonl were added"),
    ],
)
def test_a_refused_state_names_the_files_that_were_added(tmp_path, change, expected):
    assert expected in refusal(tmp_path, change)


def test_an_added_file_is_named_in_a_mixture_and_by_preview(tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", "ab")
    data = [{"path": other, "weight": 1}, {"path": tmp_path / "data", "weight": 3}]
    assert "extra.jsonl was added" in refusal(tmp_path, add("extra.jsonl"), data, repeat=True)

    refusal(tmp_path, add("more.jsonl"))
    flags = ["--tokenizer=builtin", "--seq-len=8", "--packing=pad", "--micro-batch-size=1"]
    state = ["--state", tmp_path / "state.json"]
    shown = support.cli("preview", tmp_path / "data", *flags, *state, status=1).stderr
    assert "more.jsonl was added" in shown


def grow(folder):
    write_jsonl(folder / "old/7.jsonl", "abc")


@pytest.mark.parametrize(
    ("change", "version", "expected"),
    [
        (grow, 2, "old/7.jsonl had 28 bytes and has 42"),
        (lambda at: (at / "old/7.jsonl").unlink(), 2, "A file named 7.jsonl was removed"),
        (lambda at: [(at / f"old/{n}.jsonl").unlink() for n in "78"], 2, "40 files and has 38"),
        (grow, 1, "the last to be written is old/7.jsonl"),
        (add("extra.jsonl"), 1, "extra.jsonl was added"),
    ],
)
def test_other_changes_are_told_as_far_as_the_state_can(tmp_path, change, version, expected):
    assert expected in refusal(tmp_path, change, stream_version=version)

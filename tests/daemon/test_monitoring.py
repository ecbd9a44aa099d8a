"""Statistics, `status`, logs, warnings, and tracing a step back to its data."""

import itertools
import json
import os
import re
import threading
import warnings
from pathlib import Path

import pytest
import support
from prometheus_client.parser import text_string_to_metric_families
from support import cli, open_loader, wait_until


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 200, 40), slots=4, shuffle_tokens=300)[0]


def answered_status(*arguments, holding):
    """`status` gives up on a daemon after 2 s, which may pass on a busy machine."""
    shown = []
    wait_until(lambda: shown.append(cli("status", *arguments).stdout) or holding in shown[-1])
    return shown[-1]


def status_of(loader):
    shown = json.loads(answered_status(loader.stats()["daemon_pid"], "--json", holding="uptime"))
    [daemon] = shown["daemons"]
    assert shown["version"] == 1
    return daemon


def adds_up(read):
    fates = ["delivered", "buffered", "passed", "truncated", "cropped", "dropped", "tail"]
    return read["tokens"] + read["repeated_tokens"] + read["added_tokens"] == sum(
        read[f"{it}_tokens"] for it in fates
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": 3, "packing": "concat"},
        {"overflow": "truncate", "tail": "drop"},
        {"packing": "crop"},
    ],
)
def test_the_ledger_adds_up_after_every_step_and_every_seek(job, settings):
    ranks = [
        open_loader(job, rank=rank, world_size=2, global_batch_size=8, **settings)
        for rank in (0, 1)
    ]
    for batches in zip(*ranks, strict=True):
        stats = [loader.stats() for loader in ranks]
        if batches[0].ends_step:
            assert adds_up(stats[0]["read"])
            assert stats[0]["read"]["delivered_tokens"] == stats[0]["tokens"] + stats[1]["tokens"]
    loader = ranks[0]
    assert loader.stats()["read"]["buffered_tokens"] == loader.stats()["read"]["passed_tokens"] == 0

    list(itertools.islice(loader, 3))
    inside_a_step = loader.state_dict()
    for move in (
        lambda: loader.skip_steps(3),
        lambda: loader.load_state_dict(inside_a_step),
        loader.rewind,
    ):
        move()
        next(iter(loader))
        assert adds_up(loader.stats()["read"]) and loader.stats()["read"]["passed_tokens"] > 0
    assert all(adds_up(reader["read"]) for reader in status_of(loader)["readers"])


def test_status_shows_each_reader_as_it_sees_itself(job):
    first, second = (open_loader(job, rank=rank, world_size=2) for rank in (0, 1))
    for _ in itertools.islice(first, 10):
        pass
    del _
    assert status_of(first)["readers"][1]["batches"] == 0
    next(second)
    wait_until(lambda: support.is_asleep(support.daemon_of(second)))
    ready = second.stats()["ready"]
    daemon, stats = status_of(first), first.stats()
    assert (daemon["fingerprint"], daemon["data"]) == (first.fingerprint, [str(job["data"])])
    pinned = json.loads((support.FIXTURES / "status-v1.json").read_text())
    assert set(daemon) >= set(pinned["daemon"]) and set(daemon["readers"][0]) >= set(
        pinned["reader"]
    )

    ahead, idle = daemon["readers"]
    assert (ahead["pid"], ahead["rank"], ahead["expand_on"]) == (os.getpid(), 0, "cpu")
    assert ahead["wait_s_by_stage"] == stats["wait_s_by_stage"] and 10 <= ahead["batches"] <= 15
    assert (idle["rank"], idle["ready"], idle["held_up_by"]) == (1, ready, None) and ready >= 3
    assert idle["wait_s"] == second.stats()["wait_s"]

    shown = answered_status(holding=str(job["data"]))
    paragraph = next(it for it in shown.split("\n\n") if it.startswith(f"daemon {daemon['pid']}:"))
    assert re.search(
        rf"{os.getpid()} +1/2 +0 +\d+ +\d+ +[\d.]+% +{ready}/4 +[\d.]+ s +nothing +cpu", paragraph
    )
    read, *fates = map(int, re.findall(r"\d+", re.search("tokens  (.*)", paragraph)[1]))
    assert read == sum(fates)


def test_prometheus_text_parses_and_users_text_stays_text(tmp_path, job):
    path = job["data"].rename(tmp_path / 'a"b\\c\n\x1b[2J.jsonl')
    with open_loader(job, data=path) as loader:
        next(iter(loader))
        pid = loader.stats()["daemon_pid"]
        metrics = answered_status(pid, "--prometheus", holding=str(tmp_path))
        table = answered_status(pid, holding=str(tmp_path))
    families = {family.name: family for family in text_string_to_metric_families(metrics)}
    [share] = families["batchring_source_share_ratio"].samples
    assert (share.value, share.labels["path"]) == (1, rf'{tmp_path}/a"b\c\n\u{{1b}}[2J.jsonl')
    assert families["batchring_reader_tokens"].type == "counter"
    assert families["batchring_up"].samples[0].labels == {"daemon": str(pid)}
    assert "\x1b" not in metrics + table


def test_watching_neither_keeps_a_daemon_alive_nor_hangs_on_one(job, spawn):
    with open_loader(job) as loader:
        next(loader)
        daemon = support.daemon_of(loader)
        support.suspend(daemon)
        try:
            assert "does not answer" in cli("status", daemon.pid).stdout
        finally:
            daemon.resume()
        watcher = spawn(support.EXECUTABLE, "status", "--watch", "--json")
        # The rate is that of the last second, so it falls to 0 once the ring is full.
        reports = (json.loads(line)["daemons"] for line in itertools.islice(watcher.stdout, 1, 30))
        ours = (it for report in reports for it in report if it["pid"] == daemon.pid)
        assert any(reader["tokens_per_s"] == 0 for it in ours for reader in it["readers"])
    draining = threading.Thread(target=lambda: list(itertools.islice(watcher.stdout, 3)))
    draining.start()
    wait_until(lambda: support.has_ended(daemon))
    draining.join()
    watcher.stdout.close()
    assert watcher.wait() == 0
    assert "no daemon with pid" in cli("status", daemon.pid, status=1).stderr


@pytest.mark.network
def test_a_starved_trainer_is_warned_once_with_the_stage_and_the_cure(tmp_path):
    data = support.write_jsonl(
        tmp_path / "data.jsonl", [os.urandom(2000).hex() for _ in range(500)]
    )
    job = {"data": data, "tokenizer": support.hub_folder("google-t5/t5-small"), "repeat": True}
    job |= {"seq_len": 2048, "micro_batch_size": 8, "shuffle_tokens": 200_000, "workers": 1}
    with open_loader(job) as loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in loader:
            if caught:
                break
        list(map(support.digest, itertools.islice(loader, 100)))
        assert loader.stats()["held_up_by"] == "tokenize"
        assert status_of(loader)["readers"][0]["held_up_by"] == "tokenize"
    [warning] = caught
    assert re.search("held up by tokenizing.*1 workers.*batchring prepare", str(warning.message))


def test_the_log_is_easy_to_find_and_bounded(job):
    with open_loader(job) as loader:
        log = Path(loader.stats()["log"])
        assert status_of(loader)["log"] == str(log)
        assert f"a reader attached pid={os.getpid()} rank=0" in log.read_text()
        for epoch in range(1, 2400):
            loader.set_epoch(epoch)
            next(iter(loader))
        lines = log.read_text().splitlines()
        assert 100_000 < log.stat().st_size <= 256 * 1024 and "started" not in lines[0]
        assert all(re.match(r"\d{4}-", line) for line in lines) and "epoch=2399" in "".join(
            lines[-3:]
        )


def traced(job, *flags, status=0):
    settings = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--shuffle-tokens=300"]
    return cli("preview", job["data"], *settings, "--micro-batch-size=2", *flags, status=status)


@pytest.mark.parametrize("size", [("global_batch_size", 12), ("global_batch_tokens", 150)])
def test_preview_shows_the_very_step_with_each_segments_line(tmp_path, job, size):
    lines = [[*map(int, json.loads(it)["text"].split()), support.EOS] for it in job["data"].open()]
    deal = ["--rank=2", "--world-size=3", f"--{size[0].replace('_', '-')}={size[1]}"]
    with open_loader(job | dict([size]), rank=2, world_size=3) as loader:
        loader.set_epoch(1)
        seen = [(batch, loader.state_dict()) for batch in loader]
    step = [batch for batch, _ in seen if batch.step == 9]
    for name, last in [("earlier", 3), ("just_before", 8)]:
        state = next(state for batch, state in seen if batch.step == last and batch.ends_step)
        (tmp_path / name).write_text("\ufeff" + json.dumps(state, indent=2))

    for flags in [
        ["--epoch=1", "--step=9"],
        ["--state", tmp_path / "earlier", "--step=9"],
        ["--state", tmp_path / "just_before"],
    ]:
        shown = json.loads(traced(job, *deal, *flags, "--json").stdout)
        assert (shown["epoch"], shown["step"]) == (1, 9)
        rows = [
            (it.micro_step, row.tolist()) for it in step for row in it["input_ids"][: it.num_rows]
        ]
        assert [(row["micro_step"], row["input_ids"]) for row in shown["rows"]] == rows
        for row in shown["rows"]:
            for segment in row["segments"]:
                file, line = segment["origin"].split(", line ")
                ids = row["input_ids"][segment["start"] :][: segment["length"]]
                assert file == str(job["data"]) and set(ids) <= set(lines[int(line) - 1])
    assert (
        f"segment 0..{shown['rows'][0]['segments'][0]['length']} from {job['data']}, line "
        in traced(job, *deal, *flags).stdout
    )


def test_preview_never_shows_another_step_than_the_one_asked_for(tmp_path, job):
    (tmp_path / "state").write_text(json.dumps(open_loader(job, seed=1).state_dict()))
    assert "ends before step 900" in traced(job, "--step=900", status=2).stderr
    assert "seed was 1" in traced(job, "--state", tmp_path / "state", status=1).stderr
    assert "leave --epoch out" in traced(job, "--repeat", "--step=1", "--epoch=1", status=2).stderr
    without = ["preview", job["data"], "--tokenizer=builtin", "--step=1"]
    assert "seq_len is missing" in cli(*without, status=2).stderr
    assert "micro_batch_size is missing" in cli(*without, "--seq-len=8", status=2).stderr


def test_help_has_examples_and_completions_work():
    commands = re.findall(r"^  (\w+)  ", cli("--help").stdout.partition("Options")[0], re.MULTILINE)
    for command in {"", *commands} - {"help", "demo", "doctor"}:
        assert re.search("Examples?:\n.*batchring", cli(*command.split(), "--help").stdout), command
    script = cli("completions", "bash").stdout
    words = "COMP_WORDS=(batchring serve --seq); COMP_CWORD=2"
    complete = f'{words}; _batchring batchring --seq serve; echo "$COMPREPLY"'
    assert support.run("bash", "-c", f"{script}\n{complete}").stdout == "--seq-len\n"


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_no_color_is_honoured_on_a_terminal(no_color, is_coloured):
    ours, theirs = os.openpty()
    cli("status", "--help", stdout=theirs, env={"NO_COLOR": no_color, "TERM": "xterm"})
    assert (b"\x1b[" in os.read(ours, 65536)) == is_coloured
    os.close(ours)
    os.close(theirs)

"""Daemons and readers that die, stall or misbehave, and hosts that are short of something."""

import itertools
import json
import mmap
import os
import random
import signal
import socket
import struct
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chaos
import pytest
import support
from hosts import needs_mounts
from support import digest, open_loader, wait_until

import batchring


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 200, 20), slots=2, repeat=True, shuffle_tokens=300)[0]


@pytest.fixture
def long_job(tmp_path):
    """Several blocks, in file order."""
    support.write_prose(tmp_path / "long.jsonl", 0, documents=3000, longest=4000)
    job = {"data": tmp_path / "long.jsonl", "tokenizer": "builtin", "seq_len": 4096, "workers": 1}
    return job | {"micro_batch_size": 4, "shuffle": False, "shuffle_tokens": 100_000}


@pytest.fixture
def daemons_run(tmp_path, monkeypatch):
    """daemons_run(shell): daemons started from now on run after that line of shell."""

    def wrap(shell):
        script = tmp_path / "daemon.sh"
        script.write_text(f'#!/bin/bash\n{shell}\nexec {support.EXECUTABLE} "$@"\n')
        script.chmod(0o700)
        monkeypatch.setenv("BATCHRING_DAEMON", str(script))

    return wrap


@pytest.fixture
def served(job, spawn):
    """The address of a daemon that serves `job`."""
    address = f"@batchring-test-{uuid.uuid4()}"
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--repeat", "--shuffle-tokens=300"]
    daemon = spawn(
        support.EXECUTABLE,
        "serve",
        job["data"],
        *flags,
        "--socket",
        address,
        stderr=subprocess.DEVNULL,
    )
    daemon.stdout.readline()
    return address


def take(loader, count):
    return [digest(batch) for batch in itertools.islice(loader, count)]


def attach(address):
    return batchring.Loader.attach(address, micro_batch_size=2, fields=support.ALL_FIELDS)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_every_rank_goes_on_with_one_new_daemon_and_one_warning(job, ending):
    ranks = [open_loader(job, rank=rank, world_size=3, global_batch_size=12) for rank in range(3)]
    expected = [take(loader, 40) for loader in ranks]
    for loader in ranks:
        loader.set_epoch(0)
    found = [take(loader, 7) for loader in ranks]
    daemon = support.daemon_of(ranks[0])
    daemon.send_signal(ending)
    wait_until(lambda: support.has_ended(daemon))

    for rank, loader in enumerate(ranks):
        with pytest.warns(RuntimeWarning, match=rf"\(pid {daemon.pid}\) died") as warnings:
            assert found[rank] + take(loader, 33) == expected[rank]
        assert len(warnings) == loader.stats()["restarts"] == 1
        assert ("leaving on SIGTERM" in str(warnings[0].message)) == (ending == signal.SIGTERM)
    assert len({loader.stats()["daemon_pid"] for loader in ranks} - {daemon.pid}) == 1


def test_a_c_reader_goes_on_too(tmp_path, long_job, daemons_run):
    program = support.build_c("examples/train.c", tmp_path)
    job = long_job | {"data": str(long_job["data"]), "slots": 2}
    # Another number of workers gives the straight run a daemon of its own.
    expected = support.run(program, json.dumps(job | {"workers": 2})).stdout
    fault = support.build_restriction("DIE_AT=4000000", tmp_path)
    daemons_run(f"mkdir {tmp_path}/first 2>/dev/null && export LD_PRELOAD={fault}")
    done = support.run(program, json.dumps(job))
    assert done.stdout == expected and done.stderr.count("batchring: warning: the daemon") == 1


@pytest.mark.filterwarnings("ignore:the daemon")
def test_a_daemon_that_keeps_dying_is_given_up_with_its_last_words(tmp_path, long_job, daemons_run):
    daemons_run(f"export LD_PRELOAD={support.build_restriction('DIE_AT=4000000', tmp_path)}")
    loader, found = open_loader(long_job), []
    with pytest.raises(batchring.DaemonLost) as raised:
        found.extend(digest(batch) for batch in loader)
    assert "died 5 times" in str(raised.value) and "the planted last words" in str(raised.value)

    daemons_run("")
    loader.load_state_dict(loader.state_dict())
    assert found and found + [digest(it) for it in loader] == support.read_digests(long_job)


def test_a_named_ring_of_a_daemon_that_dies_at_once_is_removed(tmp_path, job, daemons_run):
    daemons_run(f"export LD_PRELOAD={support.build_restriction('DIE_BEFORE_RING', tmp_path)}")
    before = set(Path("/dev/shm").glob("batchring-*"))
    with pytest.raises(batchring.DaemonLost, match=r"died 5 times.*a reader attached"):
        open_loader(job, ring_backing="named")
    wait_until(lambda: set(Path("/dev/shm").glob("batchring-*")) <= before)


def test_a_panic_in_a_worker_is_an_error_for_its_readers(tmp_path, long_job, daemons_run):
    daemons_run(f"export LD_PRELOAD={support.build_restriction('OVERREAD_AT=4000000', tmp_path)}")
    with open_loader(long_job) as loader:
        with pytest.raises(batchring.Error, match=r"internal error: .* bug in batchring"):
            list(map(digest, loader))
        stats = loader.stats()
        assert stats["batches"] > 100 and stats["restarts"] == 0
        assert "panicked" in Path(stats["log"]).read_text()


def test_an_attached_reader_is_told_and_can_save_its_state(job, served):
    loader = attach(served)
    found = take(loader, 5)
    support.kill(support.daemon_of(loader))
    with pytest.raises(batchring.DaemonLost, match=r"has gone.*Its log ends"):
        found.extend(map(digest, loader))
    with open_loader(job) as other:
        other.load_state_dict(loader.state_dict())
        assert found + take(other, 9) == take(open_loader(job), len(found) + 9)


def test_readers_that_die_or_never_release_give_their_memory_back(job, spawn):
    code = """
    loader = batchring.Loader(**job)
    kept = [next(iter(loader)) for _ in range(5)]
    print("holding")
    input()
    """
    expected = take(open_loader(job, workers=1), 300)
    with open_loader(job) as loader:
        daemon = support.daemon_of(loader)

        def held():
            return len(support.rings_of(daemon)), daemon.num_fds()

        found = take(loader, 100)
        wait_until(lambda: support.is_asleep(daemon) and held()[0] == 1)
        before = held()
        others = [spawn(*support.python_command(code, job)) for _ in range(2)]
        assert [other.stdout.readline() for other in others] == ["holding\n"] * 2
        found += take(loader, 100)
        assert held()[0] == 3
        others[0].send_signal(signal.SIGSTOP)
        for other in others:
            other.kill()
        wait_until(lambda: held() == before)
        assert found + take(loader, 100) == expected


def test_readers_that_attach_just_as_the_daemon_leaves(job):
    def come_back(seed):
        expected = take(loader := open_loader(job, seed=seed), 3)
        loader.close()
        # The daemon leaves after 2 s. A reader that misses that moment must be served as well.
        time.sleep(1.994 + seed / 1000)
        return take(open_loader(job, seed=seed), 3) == expected

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(come_back, range(12)))


@pytest.mark.slow
def test_a_seeded_chaos_run_equals_the_straight_stream(tmp_path):
    code = """
    import chaos, pathlib
    print(json.dumps(chaos.Chaos(chaos.write_job(pathlib.Path(job)), seed=1).run(kills=60)))
    """
    events = json.loads(support.run(*support.python_command(code, tmp_path)).stdout)
    assert events["worlds"] > 3 and events["stalls"] > 3 and events["steps compared"] > 100


def test_memory_and_descriptors_stay_flat(tmp_path):
    _, early, *_, late = chaos.endure(chaos.write_job(tmp_path), batches=100_000)
    for (kilobytes, descriptors), (then_kilobytes, then_descriptors) in zip(
        late, early, strict=True
    ):
        assert kilobytes - then_kilobytes < 2000 and descriptors <= then_descriptors + 2


@pytest.mark.filterwarnings("ignore:the daemon")
def test_under_a_cap_on_memory_readers_work_or_are_told_and_never_hang(job, daemons_run):
    expected, loaders = take(open_loader(job, workers=1), 9), []
    daemons_run("ulimit -v 900000; export RUST_BACKTRACE=1")
    loaders.append(open_loader(job, workers=2))
    daemon = support.daemon_of(loaders[0])
    try:
        loaders.extend(open_loader(job, workers=2) for _ in range(300))
    except batchring.Error as error:
        assert "memory" in str(error) or "thread" in str(error)
    else:
        # Where the cap stops an allocation and not a new thread, the daemon dies and is replaced.
        assert support.has_ended(daemon)
    del loaders[1:]
    assert take(loaders[0], 9) == expected


def test_a_daemon_short_of_descriptors_says_so_and_recovers(job, daemons_run):
    expected, loaders = take(open_loader(job, workers=1), 9), []
    daemons_run("ulimit -n 64")
    with pytest.raises(batchring.Error, match=r"ulimit -n|open files|os error 24"):
        loaders.extend(open_loader(job, workers=2) for _ in range(64))
    assert take(loaders[0], 9) == take(loaders[-1], 9) == expected
    del loaders[1:]
    wait_until(lambda: len(support.rings_of(support.daemon_of(loaders[0]))) == 1)
    assert take(open_loader(job, workers=2), 9) == expected


def test_a_window_past_the_memory_cap_says_so(tmp_path, daemons_run):
    daemons_run("ulimit -d 60000")
    data = support.write_jsonl(tmp_path / "data.jsonl", ["x" * 20_000_000])
    job = {"data": data, "tokenizer": "builtin", "seq_len": 64, "micro_batch_size": 1, "workers": 1}
    code = "next(iter(batchring.Loader(**job)))"
    failure = support.run(*support.python_command(code, job), status=1).stderr.splitlines()[-1]
    assert "DaemonLost" in failure and "memory allocation of" in failure


@pytest.mark.parametrize("limit", [20, 21, 22])
def test_a_reader_short_of_descriptors_gets_an_error(job, limit):
    """Each limit is reached at another step of attaching."""
    code = f"""
    from resource import RLIMIT_NOFILE, getrlimit, setrlimit
    setrlimit(RLIMIT_NOFILE, ({limit}, getrlimit(RLIMIT_NOFILE)[1]))
    loaders = []
    try:
        loaders.extend(batchring.Loader(**job) for _ in range(40))
    except batchring.Error as error:
        print(error)
    next(iter(loaders[-1]))
    """
    assert "Too many open files" in support.run(*support.python_command(code, job)).stdout


@needs_mounts
def test_a_small_dev_shm_and_a_read_only_home(tmp_path, job):
    code = """
    large = job | {"seq_len": 2**16, "micro_batch_size": 8, "slots": 8, "repeat": False}
    assert len(list(batchring.Loader(**large))) == 1
    next(iter(batchring.Loader(**job, ring_backing="named")))
    try:
        batchring.Loader(**large, ring_backing="named")
    except batchring.Error as error:
        print(error, os.listdir("/dev/shm"))
    """
    (tmp_path / "home").mkdir()
    mounts = 'mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o ro none "$HOME"'
    command = ["unshare", "-m", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    env = {"HOME": tmp_path / "home", "TMPDIR": tmp_path / "home"}
    shown = support.run(
        *command, *support.python_command(code, job | {"shuffle_tokens": None}), env=env
    ).stdout
    assert "in /dev/shm, No space left" in shown and shown.endswith("[]\n")


@needs_mounts
def test_a_cpu_quota_and_a_memory_cap_are_heeded(tmp_path, job):
    """The control group's files are copies, in both versions' layouts, that only this test sees."""
    limits = {"cgroup.controllers": "", "cpu.max": "100000 100000", "memory.max": 50 << 20}
    limits |= {"cpu.cfs_quota_us": 100_000, "cpu.cfs_period_us": 100_000}
    limits |= {"memory.limit_in_bytes": 50 << 20}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        folder = Path(f"{tmp_path}/groups/{controllers}/{group}")
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in limits.items():
            (folder / name).write_text(f"{value}\n")
    code = """
    print(batchring.Loader(**job).stats()["workers"])
    batchring.Loader(**job | {"seq_len": 2**16, "micro_batch_size": 8, "slots": 8})
    """
    mount = f'mount --bind {tmp_path}/groups /sys/fs/cgroup && exec "$@"'
    command = support.python_command(code, job)
    done = support.run("unshare", "-m", "sh", "-c", mount, "sh", *command, status=1)
    assert done.stdout == "1\n" and "this process can have 50 MiB" in done.stderr


def mutated(value, rng):
    """The same JSON with one thing changed."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = mutated(value[key], rng)
        if rng.random() < 0.1:
            del copy[key]
        return copy
    return rng.choice(
        [None, True, -1, 0, 1, 3, 2**31, 2**32 - 1, 2**61, 2**64 - 1, 0.5, "", "x", [], {}]
    )


def test_mutated_requests_harm_nobody(served):
    bystander, rng = attach(served), random.Random(0)
    expected = take(attach(served), 500)
    window = {"epoch": 0, "index": 1, "carried": 0, "sources": [[0, 0, 25, 300, 0]]}
    request = json.loads((support.FIXTURES / "request-v2.json").read_text())
    request["reader"] |= {"rank": 1, "world_size": 2, "alignment": 4, "global_batch_size": 4}
    request["want"]["batches"]["from"] = {"window": window, "row": 2, "step": 5, "micro_step": 1}
    found, replies = [], set()
    for _ in range(500):
        body = json.dumps(mutated(request, rng)).encode()
        frame = bytearray(struct.pack("<I", len(body)) + body + rng.choice([b"", b"\1\0\0\0x"]))
        if rng.random() < 0.2:
            frame[rng.randrange(len(frame))] = rng.randrange(256)
        with support.connect(served) as client:
            client.sendall(frame)
            client.shutdown(socket.SHUT_WR)
            reply, descriptors = support.receive_reply(client)
        list(map(os.close, descriptors))
        assert "internal error" not in str(reply), body
        replies |= set(reply)
        found += take(bystander, 1)
    assert found == expected and replies == {"attached", "failed"}
    log = Path(bystander.stats()["log"]).read_text()
    assert "internal error" not in log


def test_a_reader_that_scribbles_over_its_ring_harms_only_itself(served):
    bystander, rng = attach(served), random.Random(0)
    expected, found = take(attach(served), 300), []
    request = (support.FIXTURES / "request-v2.json").read_bytes()
    with support.connect(served) as client:
        client.sendall(struct.pack("<I", len(request)) + request)
        _, [ring] = support.receive_reply(client)
        with mmap.mmap(ring, 0) as memory:
            for _ in range(300):
                memory[:] = rng.choice([bytes(len(memory)), rng.randbytes(len(memory))])
                client.sendall(bytes(4))
                found += take(bystander, 1)
            support.cli("status", bystander.stats()["daemon_pid"])
        os.close(ring)
    assert found == expected


def test_mutated_states_are_refused_or_read(job):
    loader, rng, refused = open_loader(job, repeat=False, packing="concat"), random.Random(0), 0
    take(loader, 30)
    # The checksum of a newer state would stop every change before it could do harm.
    state = support.in_format_1(loader.state_dict())
    for _ in range(1000):
        try:
            loader.load_state_dict(
                mutated(mutated(state, rng) if rng.random() < 0.3 else state, rng)
            )
            take(loader, 2)
        except batchring.StateError:
            refused += 1
    assert 500 < refused < 1000 and loader.stats()["restarts"] == 0

"""Starting, sharing and ending daemons, and who may talk to one."""

import json
import os
import shutil
import signal
import struct
import uuid
from pathlib import Path

import psutil
import pytest
import support
from support import EXECUTABLE, digest, open_loader, read_digests, wait_until

import batchring

READER = {"micro_batch_size": 2, "fields": support.ALL_FIELDS}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 60, 20))[0]


@pytest.fixture
def address():
    return f"@batchring-test-{uuid.uuid4()}"


@pytest.fixture
def serve(spawn, job):
    def start(*arguments, **options):
        flags = [job["data"], "--tokenizer", job["tokenizer"], "--seq-len", 16]
        daemon = spawn(EXECUTABLE, "serve", *flags, *arguments, **options)
        assert "listening on" in daemon.stdout.readline(), daemon.stderr.read()
        return daemon

    return start


def attached_digests(address, **settings):
    with batchring.Loader.attach(address, **READER | settings) as loader:
        return [digest(batch) for batch in loader]


def exchange(address, request):
    """Sends one frame, and returns the reply's JSON and descriptors."""
    with support.connect(address) as client:
        client.sendall(struct.pack("<I", len(request)) + request)
        return support.receive_reply(client)


def test_serve_gives_what_a_loader_gets_and_cleans_up(tmp_path, job, serve):
    path = tmp_path / "job.sock"
    daemon = serve("--socket", "job.sock", cwd=tmp_path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert attached_digests(path) == attached_digests(path) == read_digests(job)
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0 and not path.exists()


def test_a_loader_joins_the_served_daemon_of_its_job(job, serve):
    daemon = serve()
    assert open_loader(job).stats()["daemon_pid"] == daemon.pid


def test_a_job_file_of_version_1(tmp_path, spawn, address):
    folder = shutil.copytree(support.FIXTURES / "job-v1", tmp_path / "moved")
    flags = ["--seed", 4, "--socket", address]
    spawn(EXECUTABLE, "serve", folder / "job.toml", *flags, cwd="/").stdout.readline()
    same = {
        "data": [
            {"path": folder / "tides.jsonl", "weight": 3},
            {"path": folder / "b*.jsonl", "weight": 1, "text_key": "note.body"},
        ],
        "tokenizer": "builtin",
        "seq_len": 48,
        "packing": "concat",
        "overlap": 4,
        "epoch_tokens": 2000,
        "seed": 4,
    }
    assert attached_digests(address) == read_digests(same | READER)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('data = "x"\nseq_len = \n', "job.toml, line 2"),
        ("seqlen = 4", 'job.toml: unknown setting "seqlen"'),
        ("micro_batch_size = 4", "is a reader setting"),
        ("version = 2", "has version 2"),
    ],
)
def test_a_wrong_job_file(tmp_path, content, message):
    (tmp_path / "job.toml").write_text(content)
    assert message in support.cli("serve", tmp_path / "job.toml", status=2).stderr


def test_a_socket_in_use_is_kept_and_a_stale_one_replaced(tmp_path, job, serve):
    flags = ("serve", job["data"], "--tokenizer=builtin", "--seq-len=4", "--socket")
    first = serve("--socket", "job.sock", cwd=tmp_path)
    assert "already listens" in support.cli(*flags, "job.sock", cwd=tmp_path, status=2).stderr
    assert "not a socket" in support.cli(*flags, "data.jsonl", cwd=tmp_path, status=2).stderr
    assert "shorter path" in support.cli(*flags, "x" * 200, status=2).stderr
    first.kill()
    first.wait()
    serve("--socket", "job.sock", cwd=tmp_path)
    assert attached_digests(tmp_path / "job.sock") == read_digests(job)


def test_attach_takes_reader_settings_and_needs_a_daemon(address):
    with pytest.raises(batchring.SettingsError, match="seq_len is a job setting"):
        attached_digests(address, seq_len=8)
    with pytest.raises(batchring.DaemonLost, match="no daemon listens"):
        attached_digests(address)


def test_a_daemon_on_demand_leaves_after_its_last_reader_and_leaves_nothing(tmp_path, job, spawn):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    code = """
    loader = batchring.Loader(**job, ring_backing="named")
    batch = next(iter(loader))
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print(loader.stats()["daemon_pid"])
    input()
    """
    env = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], scratch)
    reader = spawn(*support.python_command(code, job), env=env, cwd=scratch)
    daemon = psutil.Process(int(reader.stdout.readline()))
    assert not list(Path("/dev/shm").glob(f"batchring-{daemon.pid}-*"))
    # The reader's child still has the socket, and must not keep the daemon alive.
    reader.kill()
    wait_until(lambda: support.has_ended(daemon))
    assert not list(scratch.iterdir())


def test_the_daemon_is_not_tied_to_the_rank_that_started_it(job, spawn):
    code = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.set_inheritable(os.dup(1), True)
    loader = batchring.Loader(**job)
    print(loader.stats()["daemon_pid"])
    input()
    """
    env = {"CUDA_VISIBLE_DEVICES": "3"}
    starter = spawn(*support.python_command(code, job), env=env, start_new_session=True)
    daemon = psutil.Process(int(starter.stdout.readline()))
    with open_loader(job) as loader:
        os.killpg(starter.pid, signal.SIGKILL)
        # This returns only once nobody holds the pipes.
        starter.communicate()
        assert [digest(batch) for batch in loader] == read_digests(job)
        assert loader.stats()["daemon_pid"] == daemon.pid
        assert set(daemon.cpu_affinity()) >= os.sched_getaffinity(0)
        assert "CUDA_VISIBLE_DEVICES" not in daemon.environ()


def test_two_jobs_side_by_side_stay_apart(job):
    first, second = open_loader(job), open_loader(job, seed=1)
    assert first.stats()["daemon_pid"] != second.stats()["daemon_pid"]
    assert first.fingerprint != second.fingerprint
    support.kill(support.daemon_of(first))
    assert [digest(batch) for batch in second] == read_digests(job, seed=1)


def test_a_missing_executable_is_named(job, monkeypatch):
    monkeypatch.setenv("BATCHRING_DAEMON", "/nowhere/batchring")
    with pytest.raises(batchring.DaemonLost, match="cannot start the daemon /nowhere/batchring"):
        open_loader(job)


@pytest.mark.parametrize("without", ["MEMFD", "DESCRIPTORS"])
def test_a_named_ring_is_the_fallback(tmp_path, job, serve, address, without):
    library = support.build_restriction(f"WITHOUT_{without}", tmp_path)
    serve("--socket", address, env={"LD_PRELOAD": library})
    with batchring.Loader.attach(address, **READER) as loader:
        assert loader.stats()["ring_backing"] == "named"
        assert [digest(batch) for batch in loader] == read_digests(job)
    with pytest.raises(batchring.Error, match="ring"):
        attached_digests(address, ring_backing="memfd")


# A client cannot read a note that lacks a count, so to add one is to raise the protocol's number.
LEDGER_KEYS = {
    "documents",
    "tokens",
    "split_documents",
    "repeated_tokens",
    "transformed_documents",
    "added_tokens",
    "truncated_documents",
    "truncated_tokens",
    "cropped_documents",
    "cropped_tokens",
    "dropped_documents",
    "dropped_tokens",
    "tail_rows",
    "tail_tokens",
    "empty_documents",
    "bad_records",
    "repaired_records",
    "respelled_records",
    "filtered_records",
    "held_out_records",
    "rejected_records",
    "continued_documents",
    "excluded_documents",
    "excluded_tokens",
    "unkept_documents",
    "unkept_tokens",
}


def test_protocol_2_and_ring_layout_1_are_as_written_down(serve, address, job):
    serve("--socket", address, "--shuffle=false", "--packing=pad")
    request = (support.FIXTURES / "request-v2.json").read_bytes()
    with support.connect(address) as client:
        client.sendall(struct.pack("<I", len(request)) + request)
        reply, [ring] = support.receive_reply(client)
        slot_bytes = reply["attached"]["ring"]["slot_bytes"]

        def read(layout, offset):
            return struct.unpack(layout, os.pread(ring, struct.calcsize(layout), offset))

        assert read("<8s3Q", 0) == (b"BATCHRNG", 1, 2, slot_bytes)
        client.sendall(struct.pack("<I", 0))
        wait_until(lambda: read("<Q", 64) == (2,))
        slot = 4096 + read("<Q", 320 + 8)[0] * slot_bytes
        batch = list(open_loader(job, shuffle=False, packing="pad", micro_batch_size=1))[1]
        assert read("<6I", slot) == (0, 1, 16, len(batch["cu_seqlens"]), 0, 0)
        assert read("<3Q", slot + 24) == (0, 1, batch.num_targets)
        assert read("<d", slot + 136) == (batch.step_weight,)
        assert list(read("<16q", slot + 192)) == batch["input_ids"][0].tolist()
        assert list(read("<16q", slot + 320)) == batch["labels"][0].tolist()
        first = 4096 + read("<Q", 320)[0] * slot_bytes
        note_bytes, payload_bytes = read("<IQ", first + 92)
        note = json.loads(os.pread(ring, note_bytes, first + 192 + payload_bytes))
        assert note["window"] == {"epoch": 0, "index": 0, "carried": 0, "sources": [[0] * 5]}
        assert set(note) == {"window", "digest", "ledger", "sources"}
        assert set(note["ledger"]) == LEDGER_KEYS
        with pytest.raises(PermissionError):
            os.ftruncate(ring, 0)
        os.close(ring)


def test_other_versions_and_nonsense_are_refused_and_harm_nobody(serve, address, job):
    serve("--socket", address)
    for request in (support.FIXTURES / "request-v1.json").read_bytes(), b'{"protocol": 3}':
        assert "speaks protocol 2" in exchange(address, request)[0]["failed"]["message"]
    assert "malformed" in exchange(address, b"\xff nonsense")[0]["failed"]["message"]
    assert attached_digests(address) == read_digests(job)


@needs_root
def test_another_user_gets_no_ring(serve, address):
    serve("--socket", address)
    code = """
    import socket
    os.setuid(65534)
    client = socket.socket(socket.AF_UNIX)
    client.connect(job.replace("@", "\\0"))
    data, descriptors, _, _ = socket.recv_fds(client, 65536, 1)
    print(json.loads(data[4:])["failed"]["message"], descriptors)
    """
    refusal = support.run(*support.python_command(code, address)).stdout
    assert refusal == "the daemon belongs to another user: start your own []\n"


@needs_root
def test_a_client_tells_another_users_socket_nothing(job, serve, spawn):
    served = serve()
    address = json.loads(support.cli("status", served.pid, "--json").stdout)["daemons"][0]["socket"]
    served.kill()
    served.wait()
    code = """
    import socket
    os.setuid(65534)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(job.replace("@", "\\0"))
    listener.listen()
    print("listening")
    while True:
        print(listener.accept()[0].recv(100))
    """
    stranger = spawn(*support.python_command(code, address))
    assert stranger.stdout.readline() == "listening\n"
    with pytest.raises(batchring.DaemonLost, match="another user"):
        attached_digests(address)
    assert len(read_digests(job)) > 1
    assert [stranger.stdout.readline() for _ in range(2)] == ["b''\n"] * 2

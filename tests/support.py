"""What the tests share: corpora whose tokens can be told apart, and ways to look at batches."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

import batchring

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
EXECUTABLE = Path(sys.executable).with_name("batchring")

# A deadline only turns a hang into a failure, so it leaves room for the busiest machine.
DEADLINE_S = 240

# The ids of the `numbers` tokenizer.
PAD, EOS, UNKNOWN, FIRST_WORD, VOCAB_SIZE = 0, 1, 2, 3, 20_000
BUILTIN_EOS = 256
IGNORED = -100
ALL_FIELDS = [
    "input_ids",
    "labels",
    "position_ids",
    "cu_seqlens",
    "shift_labels",
    "loss_mask",
    "attention_mask",
    "segment_ids",
]


def write_jsonl(path, texts, key="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return path


def write_number_tokenizer(folder):
    vocab = {"<pad>": PAD, "<eos>": EOS, "<unk>": UNKNOWN}
    vocab |= {str(id): id for id in range(FIRST_WORD, VOCAB_SIZE)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>", "pad_token": "<pad>"}')
    return folder


def as_masked(job):
    """A job of the `numbers` tokenizer under a masked objective. Its texts then have no frame."""
    folder = shutil.copytree(job["tokenizer"], job["data"].with_name("masked"))
    (folder / "tokenizer_config.json").write_text('{"mask_token": "<unk>", "pad_token": "<pad>"}')
    return job | {"tokenizer": folder, "objective": "masked", "packing": "best-fit", "overlap": 0}


def write_numbered(path, lengths, first=FIRST_WORD):
    """Documents in which no word repeats. Returns their ids; each length counts the EOS."""
    words = itertools.count(first)
    documents = [list(itertools.islice(words, length - 1)) for length in lengths]
    assert next(words) <= VOCAB_SIZE and all(documents)
    write_jsonl(path, (" ".join(map(str, document)) for document in documents))
    return [[*document, EOS] for document in documents]


def random_lengths(seed, count, longest):
    rng = random.Random(seed)
    return [rng.randint(2, longest) for _ in range(count)]


def write_prose(path, seed, documents, longest=400):
    """Distinct ASCII documents for the builtin tokenizer, quick enough to fill many blocks."""
    rng = random.Random(seed)
    texts = [f"{n}:{rng.randbytes(rng.randrange(longest // 2)).hex()}" for n in range(documents)]
    write_jsonl(path, texts)
    return texts


@functools.cache
def hub_folder(name):
    """A model's tokenizer files, downloaded by the hub's own client."""
    from huggingface_hub import snapshot_download

    names = [
        "tokenizer*.json",
        "special_tokens_map.json",
        "config.json",
        "vocab.json",
        "merges.txt",
    ]
    return Path(snapshot_download(name, allow_patterns=names))


def rows_of(batch):
    """A batch's rows without filler, each a list of segments, each a list of ids."""
    ids, mask = batch["input_ids"], batch["attention_mask"].ravel()
    flat, width = ids.ravel().tolist(), ids.shape[1]
    rows = [[] for _ in ids]
    for start, end in itertools.pairwise(batch["cu_seqlens"].tolist()):
        if mask[start]:
            rows[start // width].append(flat[start:end])
    return [row for row in rows if row]


def in_format_1(state):
    """What 0.1 would have saved at the same position. It has no checksum, so tests can edit it."""
    data = json.loads(state["fingerprint"]["data"])["data"]
    return state | {"version": 1, "fingerprint": state["fingerprint"] | {"data": data}}


def new_loader(**settings):
    """Stream version 1 starts no run, so a loader of that version resumes one at its very start."""
    loader = batchring.Loader(**settings)
    if settings.get("stream_version") == 1:
        loader.load_state_dict(in_format_1(loader.state_dict()))
    return loader


def open_loader(job, **settings):
    """A loader with every field, which `rows_of` needs."""
    return new_loader(**{"fields": ALL_FIELDS, "timeout_s": DEADLINE_S, **job, **settings})


def read_rows(job, **settings):
    """One epoch's rows, and the loader's stats."""
    with open_loader(job, **settings) as loader:
        return [row for batch in loader for row in rows_of(batch)], loader.stats()


def read_segments(job, **settings):
    return [segment for row in read_rows(job, **settings)[0] for segment in row]


def read_documents(data, **settings):
    """Each document's ids in file order. They must fit `seq_len`."""
    job = {"tokenizer": "builtin", "seq_len": 4096, "micro_batch_size": 4, "data": data}
    return read_segments(job | {"packing": "pad", "shuffle": False}, **settings)


def builtin_ids(texts):
    return [[*text.encode(), BUILTIN_EOS] for text in texts]


def arrays_of(batch):
    """Its arrays by their names in C, with the block mask's tables taken apart."""
    arrays = {}
    for name, value in batch.items():
        parts = value if name == "block_mask" else {"": value}
        arrays |= {f"{name}.{part}".rstrip("."): array for part, array in parts.items()}
    return arrays


def digest(batch):
    """A batch's place, counts and bytes, as a short string."""
    place = (batch.epoch, batch.step, batch.micro_step, batch.ends_step)
    counts = (batch.num_rows, batch.num_tokens, batch.num_targets, batch.step_targets)
    hashed = hashlib.sha256(repr((place, counts, batch.max_seqlen)).encode())
    for array in arrays_of(batch).values():
        hashed.update(array.tobytes())
    return hashed.hexdigest()[:16]


def read_digests(job, **settings):
    with open_loader(job, **settings) as loader:
        return [digest(batch) for batch in loader]


def popen(*command, env=None, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = {name: str(value) for name, value in (os.environ | (env or {})).items() if value != ""}
    return subprocess.Popen(list(map(str, command)), text=True, env=env, **pipes | options)


def run(*command, status=0, timeout=3 * DEADLINE_S, **options):
    """Runs a command to its end. `env` adds variables, and an empty value removes one."""
    with popen(*command, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(command, status, out, err)


def cli(*arguments, **options):
    return run(EXECUTABLE, *arguments, **options)


def python_command(code, job=None):
    """The command that runs `code` with `batchring` and `support` imported, and `job` set."""
    preamble = "import json, os, sys, batchring, support; job = json.loads(sys.argv[1])\n"
    # The `if` lets `code` keep the indentation that it has in a test.
    body = f"if True:\n{code}" if code.startswith("\n") else code
    return sys.executable, "-u", "-c", preamble + body, json.dumps(job, default=str)


def daemon_of(loader):
    return psutil.Process(loader.stats()["daemon_pid"])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def rings_of(process):
    """The inode of each ring that it has mapped."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:batchring" in line}


def connect(address):
    client = socket.socket(socket.AF_UNIX)
    client.connect(address.replace("@", "\0"))
    return client


def receive_reply(client):
    """The first frame that is neither a bell nor the log, or {} for none, and its descriptors."""
    while True:
        head, descriptors, _, _ = socket.recv_fds(client, 4, 2, socket.MSG_WAITALL)
        if not head:
            return {}, []
        reply = json.loads(client.recv(int.from_bytes(head, "little"), socket.MSG_WAITALL) or "{}")
        if reply and "log" not in reply:
            return reply, descriptors
        list(map(os.close, descriptors))


def build_c(source, folder, compiler=("gcc", "-std=c99")):
    """A program, built against the installed header and library."""
    flags = run(sys.executable, "-m", "batchring", "--c-flags").stdout.split()
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-g"]
    run(*compiler, *strict, ROOT / source, *flags, "-lm", "-o", folder / "program")
    return folder / "program"


def build_restriction(macro, folder):
    """A library to preload into a daemon; see tests/c/restricted_host.c."""
    source, library = ROOT / "tests/c/restricted_host.c", folder / "restricted.so"
    run("gcc", "-shared", "-fPIC", f"-D{macro}", source, "-o", library)
    return library


def wait_until(condition, seconds=DEADLINE_S, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def is_asleep(process, watch_s=0.02):
    """Whether no thread ran or was ready to run. One that is denied a core is not asleep."""

    def look():
        # psutil takes so long over many threads that on a busy machine some timer always ends.
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        wanted = r"(?s)State:\s(\w).*?(voluntary_ctxt.*)"
        return [re.search(wanted, (it / "status").read_text()).groups() for it in threads]

    try:
        before = look()
        time.sleep(watch_s)
        return look() == before and {state for state, _ in before} == {"S"}
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_polling(pid):
    """Whether a thread, or a process's main one, sleeps on a socket, as a waiting reader does."""
    return "poll" in Path(f"/proc/{pid}/wchan").read_text()


def suspend(process):
    """Its other threads may run on until one has taken the signal."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def kill(process):
    # A daemon without readers may have left by itself.
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    wait_until(lambda: has_ended(process))

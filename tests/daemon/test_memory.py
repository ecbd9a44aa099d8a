"""The daemon's memory follows a budget, which changes no row."""

import itertools
import json
import os
import random

import pytest
import support
import zstandard
from hosts import needs_mounts
from saving import jsonl, parquet, save, zst
from support import open_loader

JOB = {"tokenizer": "builtin", "seq_len": 2048, "micro_batch_size": 16, "fields": ["input_ids"]}
JOB["keep_duplicates"] = True


def copies(folder, name, data, count):
    first = save(folder / f"0{name}", data)
    for number in range(1, count):
        os.link(first, folder / f"{number}{name}")
    return folder


def wide_archive(megabytes):
    """It fills a window of 2 MiB quickly, and has few tokens."""
    rng = random.Random(0)
    lines = [json.dumps({"text": rng.randbytes(50).hex(), "x": "-" * 9900}) for _ in range(100)]
    return zstandard.compress("\n".join(rng.choices(lines, k=100 * megabytes)).encode(), 3)


def peak_after_each(loader, rounds):
    status = f"/proc/{loader.stats()['daemon_pid']}/status"
    for _ in rounds:
        with open(status) as lines:
            yield next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def test_it_is_flat_over_a_hundred_short_epochs_of_many_sources(tmp_path):
    archive = wide_archive(3)
    data = [
        {"path": copies(tmp_path / str(n), ".jsonl.zst", archive, 60), "weight": 1}
        for n in range(8)
    ]
    with open_loader(JOB, data=data, epoch_tokens=100_000, shuffle_files=16) as loader:
        peaks = list(peak_after_each(loader, (list(loader) for _ in range(100))))
    assert peaks[-1] < 1.5 * peaks[9]


@pytest.mark.parametrize("version", [1, 2])
def test_it_is_flat_over_a_hundred_rewinds(tmp_path, version):
    rng = random.Random(0)
    table = parquet({"text": [rng.randbytes(9999).hex() for _ in range(150)]}, compression="none")
    job = JOB | {"data": copies(tmp_path, ".parquet", table, 4), "shuffle_tokens": 99_999}
    with open_loader(job, stream_version=version, slots=2) as loader:
        rounds = ((list(itertools.islice(loader, 9)), loader.rewind()) for _ in range(100))
        peaks = list(peak_after_each(loader, rounds))
    assert peaks[-1] < 1.5 * peaks[9]


def in_container(tmp_path, job, megabytes):
    """What a trainer reports where the control group's cap is that. The cap is not enforced."""
    code = """
    try:
        with support.open_loader(job) as loader:
            digests = list(map(support.digest, loader))
            status = open(f"/proc/{loader.stats()['daemon_pid']}/status").read()
        print(json.dumps([digests, int(status.split("VmHWM:")[1].split()[0]) >> 10]))
    except batchring.SettingsError as error:
        print(json.dumps(str(error)))
    """
    for name in "memory.max", "memory/memory.limit_in_bytes":
        save(tmp_path / "groups" / name, f"{megabytes << 20}\n".encode())
    script = f'mount --bind {tmp_path}/groups /sys/fs/cgroup && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", script, "sh", *support.python_command(code, job)]
    return json.loads(support.run(*command).stdout)


@needs_mounts
def test_a_small_container_gets_the_same_rows_in_less_memory(tmp_path):
    job = JOB | {"data": copies(tmp_path / "data", ".jsonl.zst", wide_archive(3), 64)}
    (roomy, roomy_peak), (tight, tight_peak) = (
        in_container(tmp_path, job | {"workers": workers}, megabytes)
        for workers, megabytes in [(2, 8000), (1, 120)]
    )
    assert tight == roomy and tight_peak < 120 < roomy_peak


@needs_mounts
def test_what_cannot_fit_is_refused_with_the_setting_to_change(tmp_path):
    rng = random.Random(0)
    noise = zst(jsonl(rng.randbytes(9999).hex() for _ in range(900)))
    job = JOB | {"data": copies(tmp_path / "data", ".jsonl.zst", noise, 64)}
    assert "lower shuffle_files to " in in_container(tmp_path, job, 200)
    assert "lower shuffle_tokens to " in in_container(
        tmp_path, job | {"shuffle_tokens": 2**30}, 200
    )

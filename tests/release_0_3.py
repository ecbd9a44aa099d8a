"""The runs and the commands of fixtures/release-0.3, and the digest of rows that it holds.

They were recorded with exactly these, so what is here must never change.
"""

import hashlib
import json
import os
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import support

import batchring

FIXTURE = support.FIXTURES / "release-0.3"
GPT2 = "openai-community/gpt2"
FIELDS = ["input_ids", "labels", "position_ids", "cu_seqlens", "loss_mask", "document_ids"]
BATCHES_AFTER = 60


class Run(NamedTuple):
    job_file: str
    batches_before: int
    settings: dict | None = None
    # The run whose state this one replans.
    follows: str | None = None


RAMP = {"global_batch_size": [[0, 4], [5, 8], [8, 16]]}
PAIRS = {"fields": [*FIELDS, "pairs"]}
RUNS = {
    "plain": Run("jobs/plain.toml", 17),
    "ramp-inside-a-step": Run("jobs/plain.toml", 8, RAMP),
    "ramp-in-a-later-epoch": Run("jobs/plain.toml", 85, RAMP),
    "mixture": Run("jobs/mixture.toml", 21),
    "mixture-replanned": Run("jobs/annealing.toml", 3, follows="mixture"),
    "source-removed": Run("jobs/without-books.toml", 2, follows="mixture-replanned"),
    "source-brought-back": Run(
        "jobs/mixture.toml", 2, {"exclude": ["web/2.jsonl"]}, follows="source-removed"
    ),
    "steered": Run("jobs/steered.toml", 13),
    "steering-lifted": Run("jobs/steered.toml", 2, {"keep": 1}, follows="steered"),
    "held-out": Run("jobs/held-out.toml", 9),
    "held-out-validation": Run("jobs/held-out.toml", 2, {"split": "validation"}),
    "chats": Run("jobs/chats.toml", 11),
    "fim": Run("jobs/fim.toml", 19),
    "fim-replanned": Run("jobs/fim.toml", 2, {"fim_rate": 0.9, "seq_len": 32}, follows="fim"),
    "masked": Run("jobs/masked.toml", 19),
    "masked-replanned": Run("jobs/masked.toml", 2, {"mask_rate": 0.4}, follows="masked"),
    "pairs-of-texts": Run("jobs/pairs-of-texts.toml", 9, PAIRS),
    "pairs-of-chats": Run("jobs/pairs-of-chats.toml", 9, PAIRS),
    "weighted": Run("jobs/weighted.toml", 11),
    "prepared-job": Run("prepared/job/job.toml", 15),
    "prepared-job-validation": Run("prepared/job/job.toml", 2, {"split": "validation"}),
    "prepared-fim": Run("jobs/prepared-fim.toml", 15),
}

STEP = ["--micro-batch-size=1", "--rank=1", "--world-size=2", "--json"]
# What these print stays the same, except that later releases may add keys.
COMMANDS = {
    "inspect": ["inspect", "jobs/steered.toml", "--global-batch-size=8", "--json"],
    "inspect-a-run": ["inspect", "jobs/mixture.toml", "--tokens=20000", "--json"],
    "preview-of-weights": ["preview", "jobs/weighted.toml", "--step=3", *STEP],
    "preview-of-masks": ["preview", "jobs/masked.toml", "--rows=1", "--json"],
    "preview-of-pairs": ["preview", "jobs/pairs-of-texts.toml", "--rows=1", "--json"],
    "trace": ["trace", "jobs/weighted.toml", "--steps=2-3", *STEP],
    "trace-of-prepared": ["trace", "prepared/job/job.toml", "--steps=2-3", *STEP],
    "trace-of-one-document": ["trace", "jobs/steered.toml", "--id=870665965535803159", "--json"],
}
PREPARE_IN_SHARDS = ["prepare", "data/web", "--tokenizer", GPT2, "--id-key=url"]


def lay_out(folder):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    # A state holds the ids of a short list, but only the digest of one as long as this.
    ids = (f"{(n * 0x9E3779B97F4A7C15 % 2**63) | 2**32}\n" for n in range(1, 1200))
    (folder / "jobs/long-list.txt").write_text("".join(ids))
    # A prepared folder remembers the times of its input.
    for file in (folder / "data").rglob("*"):
        os.utime(file, (0, 0))
    return folder


def open_run(run, **settings):
    reader = {"micro_batch_size": 4, "fields": FIELDS, "timeout_s": support.DEADLINE_S}
    return batchring.Loader.from_job(run.job_file, **reader | (run.settings or {}) | settings)


def start_run(run, recorded):
    start = {"state": recorded[run.follows]["state"], "replan": True} if run.follows else {}
    return open_run(run, **start)


def digest_of_next(loader, count):
    """Of the next `count` batches, which may lie in several epochs."""
    hashed = hashlib.sha256()
    for _ in range(count):
        batch = next(loader, None) or next(loader)
        place = batch.epoch, batch.step, batch.micro_step
        counts = batch.step_targets, batch.step_pairs, batch.step_weight
        hashed.update(struct.pack("<5qd", *place, *counts))
        for field in sorted(batch):
            hashed.update(batch[field].tobytes())
    return hashed.hexdigest()[:32]


def printed_by(*command):
    """The objects that it prints, with /fixture for the current folder."""
    text = support.cli(*command).stdout.replace(str(Path.cwd()), "/fixture")
    return list(map(json.loads, text.splitlines() if command[0] == "trace" else [text]))


def reports():
    """JSON whose values are measured or estimated, so that only its keys stay the same."""
    with open_run(RUNS["mixture"]) as loader:
        digest_of_next(loader, 3)
        command, shown = ["status", loader.stats()["daemon_pid"], "--json"], []
        # `status` gives up on a daemon after 2 s, which may pass on a busy machine.
        support.wait_until(lambda: shown.extend(printed_by(*command)) or "uptime" in str(shown))
        stats = json.loads(json.dumps(loader.stats()).replace(str(Path.cwd()), "/fixture"))
        [cache] = printed_by("cache", "cache", "--json")
    [sample] = printed_by("inspect", "jobs/plain.toml", "--sample=50%", "--json")
    return {"status": shown[-1], "stats": stats, "cache": cache, "inspect-a-sample": sample}

"""A Loader that is made inside DataLoader workers."""

import uuid
import warnings

import pytest
import support
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
TWICE = "workers each read the same data as the same rank"


class Documents(IterableDataset):
    """Each document's first id. A worker takes the next of `jobs` in each epoch."""

    def __init__(self, *jobs, socket=None):
        self.jobs, self.socket, self.epoch = jobs, socket, -1

    def __iter__(self):
        warnings.simplefilter("error", RuntimeWarning)
        self.epoch += 1
        job = self.jobs[(get_worker_info().id + self.epoch) % len(self.jobs)]
        loader = self.socket and batchring.Loader.attach(self.socket, **job)
        with loader or batchring.Loader(**job) as loader:
            for batch in loader:
                yield from batch["input_ids"][: batch.num_rows, 0].tolist()


def read(documents, workers=2, **options):
    return sorted(DataLoader(documents, batch_size=None, num_workers=workers, **options))


@pytest.fixture
def job_and_ids(numbered):
    job, documents = numbered([16] * 20)
    return job, [document[0] for document in documents]


@pytest.mark.parametrize(
    ("start", "changes"),
    [
        ("fork", [{}]),
        ("fork", [{"rank": 1, "world_size": 2}]),
        ("fork", [{"seed": 0}, {"seed": 1}]),
        ("spawn", [{"rank": 0, "world_size": 1}]),
    ],
)
def test_workers_that_would_give_the_same_tokens_are_refused(job_and_ids, start, changes):
    with pytest.raises(batchring.SettingsError, match=TWICE):
        read(Documents(*(job_and_ids[0] | it for it in changes)), multiprocessing_context=start)


def test_a_spawned_worker_needs_its_rank_from_the_settings_or_a_launcher(job_and_ids, monkeypatch):
    job, ids = job_and_ids
    spawned = {"workers": 1, "multiprocessing_context": "spawn"}
    with pytest.raises(batchring.SettingsError, match=r"spawned.*give rank and world_size"):
        read(Documents(job), **spawned)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert read(Documents(job), **spawned) == ids


def test_workers_that_attach_are_refused_too(job_and_ids, spawn):
    job, address = job_and_ids[0], f"@batchring-test-{uuid.uuid4()}"
    flags = ["--tokenizer", job["tokenizer"], "--seq-len=16", "--socket", address]
    spawn(support.EXECUTABLE, "serve", job["data"], *flags).stdout.readline()
    with pytest.raises(batchring.SettingsError, match=TWICE):
        read(Documents({"micro_batch_size": 2}, socket=address))


def test_one_worker_and_workers_with_their_own_ranks_give_each_document_once(job_and_ids):
    job, ids = job_and_ids
    assert read(Documents(job), workers=1) == ids
    assert read(Documents(*(job | {"rank": rank, "world_size": 2} for rank in range(2)))) == ids


def test_workers_may_each_have_a_part_of_the_records(job_and_ids):
    job, ids = job_and_ids
    sides = [job | {"holdout": 0.5, "split": split} for split in ("train", "validation")]
    assert read(Documents(*sides)) == ids


def test_workers_may_have_files_of_their_own_and_swap_them(job_and_ids, numbered):
    job, ids = job_and_ids
    other, documents = numbered([16] * 5, name="other.jsonl", first=1000)
    data = DataLoader(Documents(job, other), None, num_workers=2, persistent_workers=True)
    for _ in range(2):
        assert sorted(data) == ids + [document[0] for document in documents]

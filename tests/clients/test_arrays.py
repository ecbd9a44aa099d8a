"""Arrays view the ring itself, and one that is kept never changes."""

import gc
import itertools
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import support
from support import digest, open_loader, read_digests

import batchring


@pytest.fixture
def job(numbered):
    return numbered(support.random_lengths(0, 200, 20), slots=4)[0]


def ring_mappings(pid="self"):
    """The address range and inode of each ring that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    rings = [line.split() for line in lines if "memfd:batchring" in line or "shm/batchring" in line]
    return [(range(*(int(end, 16) for end in it[0].split("-"))), it[4]) for it in rings]


def address_of(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


@pytest.mark.parametrize(
    ("device", "backing"), [(None, "memfd"), ("cpu", "memfd"), (None, "named")]
)
def test_arrays_lie_in_memory_that_the_daemon_maps(job, device, backing):
    with open_loader(job, device=device, ring_backing=backing) as loader:
        shared = {inode for _, inode in ring_mappings(loader.stats()["daemon_pid"])}
        [ring] = [addresses for addresses, inode in ring_mappings() if inode in shared]
        seen = set()
        for batch in loader:
            assert type(batch["labels"]).__module__ == ("torch" if device else "numpy")
            assert all(address_of(it) in ring and address_of(it) % 64 == 0 for it in batch.values())
            seen.add(address_of(batch["input_ids"]))
        stats = loader.stats()
    assert len(seen) <= 4 < stats["batches"]
    assert (stats["copied_batches"], stats["ring_backing"]) == (0, backing)


def test_torch_tensors_equal_the_numpy_arrays(job):
    for arrays, tensors in zip(open_loader(job), open_loader(job, device="cpu"), strict=True):
        for name, array in arrays.items():
            np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_kept_slice_outlives_later_batches_the_loader_and_the_daemon(job, device):
    loader = open_loader(job, device=device)
    daemon = support.daemon_of(loader)
    kept = next(iter(loader))["input_ids"][1, 2:9]
    kept[0] = -7
    values, address = kept.tolist(), address_of(kept)

    assert sum(1 for _ in loader) > 20 and kept.tolist() == values
    loader.close()
    del loader
    gc.collect()
    assert kept.tolist() == values
    support.kill(daemon)
    assert kept.tolist() == values and any(address in ring for ring, _ in ring_mappings())
    del kept
    assert not any(address in ring for ring, _ in ring_mappings())


def test_a_list_of_every_batch_is_copied_out_and_counted(job):
    with open_loader(job) as loader:
        batches = list(loader)
        assert loader.stats()["copied_batches"] == len(batches) - 3
        assert [digest(batch) for batch in batches] == read_digests(job)
        batches.clear()
        copied = loader.stats()["copied_batches"]
        assert sum(1 for _ in loader) > 20 and loader.stats()["copied_batches"] == copied


def test_writing_to_a_batch_leaves_the_later_ones_right(job):
    found = []
    for batch in open_loader(job):
        found.append(digest(batch))
        for array in batch.values():
            array.fill(77)
    assert found == read_digests(job)


def test_batches_may_be_dropped_in_any_order(job):
    rng, held, found = np.random.default_rng(0), [], []
    for batch in open_loader(job):
        found.append(digest(batch))
        held.append((batch, found[-1]))
        while held and rng.random() < 0.45:
            batch, as_taken = held.pop(rng.integers(len(held)))
            assert digest(batch) == as_taken
    assert found == read_digests(job)


def test_a_batch_is_a_mapping_that_pickles_and_a_loader_is_not(job):
    with open_loader(job, fields=["input_ids"]) as loader:
        batch = next(iter(loader))
        assert digest(pickle.loads(pickle.dumps(batch))) == digest(batch)
        assert "labels" not in batch and dict(**batch).keys() == {"input_ids"}
        with pytest.raises(KeyError, match="not among this loader's fields"):
            batch["labels"]
        with pytest.raises(TypeError, match="make one in each process"):
            pickle.dumps(loader)
    with pytest.raises(batchring.Error, match="closed"):
        next(iter(loader))


def test_a_forked_child_neither_frees_nor_takes_its_parents_batches(job):
    code = """
    loader = support.open_loader(job)
    batch = next(iter(loader))
    before = support.digest(batch)
    if os.fork() == 0:
        del batch
        try:
            next(iter(loader))
        except batchring.Error as error:
            print(error)
        loader.close()
        sys.exit(0)
    assert os.wait()[1] == 0
    rest = [support.digest(it) for it in loader]
    assert [support.digest(batch), *rest] == [before, *rest] == support.read_digests(job)
    """
    assert "make a new one here" in support.run(*support.python_command(code, job)).stdout


def test_rings_and_descriptors_are_given_back(job):
    def held():
        gc.collect()
        return len(ring_mappings()), len(os.listdir("/proc/self/fd"))

    before = held()
    for _ in range(20):
        loader = open_loader(job)
        list(itertools.islice(loader, 6))
        loader.rewind()
        next(iter(loader))
    del loader
    assert held() == before


def test_numpy_alone_is_imported(job):
    code = "next(iter(batchring.Loader(**job))); print('torch' in sys.modules)"
    assert support.run(*support.python_command(code, job)).stdout == "False\n"


def test_nothing_is_printed_at_exit_with_batches_alive(job):
    code = "loader = batchring.Loader(**job); kept = [next(iter(loader)) for _ in range(9)]"
    _, *arguments = support.python_command(code, job)
    assert support.run(sys.executable, "-X", "dev", *arguments).stderr == ""

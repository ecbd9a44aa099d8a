"""Hetu's loader, on a dataset that is not ours."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

from batchring import SettingsError
from batchring.compat import build_data_loader

PAD = 0

pytestmark = pytest.mark.filterwarnings("ignore:the loader loses data")


class Rows:
    """No more than the loader may ask of a dataset. Items are its own memory, not copies."""

    def __init__(self, lengths, width=12):
        rows = [range(100 * (row + 1), 100 * (row + 1) + n) for row, n in enumerate(lengths)]
        self.data = [[*row] + [PAD] * (width - len(row)) for row in rows]
        self.items = np.array(self.data, np.int64)

    def pad_id(self):
        return PAD

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.items[index]


def lists(loader):
    return [[row.tolist() for row in batch] for batch in loader]


def real(rows):
    return sum(token != PAD for row in rows for token in row)


def by_tokens(rows, budget, lossless):
    batches, batch = [], []
    for row in copy.deepcopy(rows):
        batch.append(row)
        if real(batch) >= budget:
            while real(batch) > budget and not lossless:
                row[real([row]) - 1] = PAD
            batches, batch = [*batches, batch], []
    return [*batches, batch] if batch and lossless else batches


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("unit", ["samples", "tokens"])
def test_batches_follow_the_rules_and_every_token_is_accounted_for(unit, lossless):
    rng = random.Random(0)
    for _ in range(100):
        dataset = Rows([rng.randint(0, 12) for _ in range(rng.randint(1, 30))])
        first = rng.randrange(len(dataset))
        rows = dataset.data[first:]
        if unit == "tokens":
            budget = rng.randint(1, 40)
            loader = build_data_loader(dataset, first, None, budget, lossless=lossless)
            expected = by_tokens(rows, budget, lossless)
        else:
            size = rng.randint(1, 6)
            loader = build_data_loader(dataset, first, size, lossless=lossless)
            runs = [rows[start : start + size] for start in range(0, len(rows), size)]
            expected = [run for run in runs if lossless or len(run) == size]
        assert lists(loader) == lists(pickle.loads(pickle.dumps(loader))) == expected
        assert lists(loader) == expected
        assert len(loader) == len(expected)
        assert dataset.items.tolist() == dataset.data
        lost, delivered = loader.stats(), [row for batch in expected for row in batch]
        assert real(delivered) + lost["cut_tokens"] + lost["tail_tokens"] == real(rows)
        assert len(delivered) + lost["tail_rows"] == len(rows)
        assert lost["cut_rows"] == sum(row not in rows for row in delivered)


def test_each_mode_has_its_own_type():
    by_samples, by_budget = (
        build_data_loader(Rows([3, 4]), 0, *it) for it in [(2, None), (None, 7)]
    )
    for loader in (by_samples, by_budget):
        assert isinstance(loader, torch.utils.data.DataLoader)
        assert loader.num_workers == 0
    (tensor,), (arrays,) = by_samples, by_budget
    assert (tensor.dtype, tensor.shape) == (torch.int64, (2, 12))
    assert type(arrays) is list
    assert {(type(row), row.dtype.name, row.shape) for row in arrays} == {
        (np.ndarray, "int64", (12,))
    }


def test_losses_are_announced():
    with pytest.warns(UserWarning, match=r"cut_rows=1, cut_tokens=2, tail_rows=1, tail_tokens=2"):
        build_data_loader(Rows([3, 4, 5, 2]), 0, global_token_num=5)


def test_a_pad_inside_a_row_counts_as_a_token():
    dataset = Rows([5], width=6)
    dataset.data[0][1] = dataset.items[0, 1] = PAD
    assert lists(build_data_loader(dataset, 0, None, 4)) == [[[100, PAD, 102, 103, PAD, PAD]]]


def test_lengths_are_found_beyond_the_rows_that_are_held_at_once():
    dataset = Rows([1 + row % 7 for row in range(2500)])
    assert lists(build_data_loader(dataset, 3, None, 20)) == by_tokens(dataset.data[3:], 20, False)


def test_batches_by_samples_need_only_a_length_and_items():
    loader = build_data_loader([[1, 2], [3, 4], [5, 6]], 1, 2)
    assert lists(loader) == [[[3, 4], [5, 6]]]
    with pytest.raises(SettingsError, match=r"needs a dataset with pad_id\(\)"):
        build_data_loader([[1, 2]], 0, None, 2)


@pytest.mark.parametrize(
    ("lengths", "arguments", "message"),
    [
        ([1], (0,), "exactly one"),
        ([1], (0, 1, 1), "exactly one"),
        ([], (0, 1), "no rows are left"),
        ([1], (1, 1), "no rows are left"),
        ([1], (-1, 1), "consumed_samples must be"),
        ([1], (0, 0), "global_batch_size must be"),
        ([1], (0, None, 0), "global_token_num must be"),
    ],
)
def test_impossible_settings_are_refused_at_once(lengths, arguments, message):
    with pytest.raises(AssertionError, match=message):
        build_data_loader(Rows(lengths), *arguments)


def test_no_dataset_gives_no_loader():
    assert build_data_loader(None, 0) is None

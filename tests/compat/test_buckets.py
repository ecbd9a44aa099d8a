"""Hetu's buckets, sorting, shifting and planning, against plain restatements of their rules."""

import pickle
import random
from itertools import accumulate

import numpy as np
import pytest
import torch

from batchring import SettingsError
from batchring.compat import (
    Bucket,
    build_fake_batch_and_len,
    get_input_and_label_buckets,
    get_sorted_batch_and_len,
    plan_packing,
)

PAD = -1


def numbered(lengths):
    return [[1000 * (row + 1) + at for at in range(count)] for row, count in enumerate(lengths)]


def padded(rows, pad=PAD):
    width = max(map(len, rows))
    return np.array([row + [pad] * (width - len(row)) for row in rows])


def bucket_of(lengths, max_seqlen, alignment=1):
    bucket = Bucket(PAD, max_seqlen, alignment)
    for row, length in zip(padded(numbered(lengths)), lengths, strict=True):
        bucket.add_data(row, length)
    return bucket


def lists(arrays):
    return [array.tolist() for array in arrays]


def quadratic_groups(lengths, capacity):
    unused, groups = list(range(len(lengths))), []
    while unused:
        group = [unused.pop(0)]
        for index in unused[::-1]:
            if sum(lengths[member] for member in group) + lengths[index] <= capacity:
                group.append(index)
                unused.remove(index)
        groups.append(group)
    return groups


def assert_packed(bucket, lengths, groups, multiple):
    rows, packs, boundaries = numbered(lengths), [], []
    for group in groups:
        tokens = [token for index in group for token in rows[index]]
        ends = list(accumulate((lengths[index] for index in group), initial=0))
        packs.append(tokens + [PAD] * (-len(tokens) % multiple))
        boundaries.append(ends + [len(packs[-1])] * (len(packs[-1]) > len(tokens)))
    assert lists(bucket.packed_batch()) == packs
    assert lists(bucket.packed_cu_seqlens_list()) == boundaries
    assert lists(bucket.packed_loss_masks()) == [[token != PAD for token in it] for it in packs]
    assert bucket.packed_batch_size() == len(groups)


@pytest.mark.parametrize("by_matrix", [False, True])
def test_packs_follow_the_rules(by_matrix):
    rng = random.Random(0)
    for _ in range(300):
        alignment = rng.choice([1, 2, 4, 8])
        capacity = alignment * rng.randint(1, 8)
        lengths = [rng.randint(1, capacity) for _ in range(rng.randint(1, 40))]
        if rng.random() < 0.5:
            lengths.sort()
        groups, matrix = quadratic_groups(lengths, capacity), None
        if by_matrix:
            groups = [sorted(group) for group in rng.sample(groups, len(groups))]
            marks = [[0.5 * (row in group) for group in groups] for row in range(len(lengths))]
            matrix = rng.choice([np.array, torch.tensor, list])(marks)
        static, by_size = rng.random() < 0.5, rng.random() < 0.5
        if by_size:
            groups.sort(key=lambda group, lengths=lengths: -sum(lengths[at] for at in group))
        bucket = bucket_of(lengths, capacity, alignment)
        bucket.pack_data(matrix, static, by_size)
        assert_packed(bucket, lengths, groups, capacity if static else alignment)


def test_padding_is_a_segment_and_the_valid_lengths_tell_it_from_a_sequence():
    bucket = bucket_of([2, 3, 4, 5, 7], 12, 4)
    bucket.pack_data(None, False)
    assert lists(bucket.packed_cu_seqlens_list()) == [[0, 2, 9, 12], [0, 4, 9, 12]]
    assert bucket.packed_valid_lengths() == [12, 9]


def test_padded_rows_have_a_count_boundaries_and_masks():
    bucket = bucket_of([2, 3, 0], 3, alignment=0)
    bucket.pad_data()
    assert lists(bucket.padded_batch()) == [[1000, 1001, PAD], [2000, 2001, 2002], [PAD] * 3]
    assert bucket.padded_batch_size() == bucket.original_batch_size() == 3
    assert lists(bucket.padded_cu_seqlens_list()) == [[0, 2, 3], [0, 3], [0, 3]]
    assert lists(bucket.padded_loss_masks()) == [[1, 1, 0], [1, 1, 1], [0, 0, 0]]
    assert bucket.padded_valid_lengths() == [2, 3, 0]


def test_an_empty_bucket_pads_to_nothing_and_does_not_pack():
    bucket = Bucket(PAD, 4, 1)
    bucket.pad_data()
    assert bucket.padded_batch() == []
    with pytest.raises(AssertionError, match="nothing to pack"):
        bucket.pack_data(None, False)


@pytest.mark.parametrize("dtype", [np.int32, np.uint16, np.uint64, ">i8"])
def test_every_row_has_one_dtype_whether_padded_or_not(dtype):
    bucket = Bucket(PAD, 3, 1)
    for length in (2, 3):
        bucket.add_data(np.arange(6).astype(dtype)[::2], length)
    bucket.pad_data()
    bucket.pack_data()
    assert lists(bucket.padded_batch()) == [[0, 2, PAD], [0, 2, 4]]
    assert {row.dtype.name for row in bucket.padded_batch() + bucket.packed_batch()} == {"int64"}
    boundaries = bucket.padded_cu_seqlens_list() + bucket.packed_cu_seqlens_list()
    assert {row.dtype.name for row in boundaries} == {"int32"}


def test_a_bucket_holds_views_and_its_results_are_snapshots():
    bucket, row = Bucket(0, 4, 1), np.array([1, 2, 3])
    bucket.add_data(row, 2)
    row[0] = 7
    bucket.pad_data()
    bucket.pack_data()
    row[0] = 8
    bucket.add_data(row, 1)
    copy = pickle.loads(pickle.dumps(bucket))
    assert (lists(copy.padded_batch()), lists(copy.packed_batch())) == ([[7, 2, 0, 0]], [[7, 2]])
    copy.pack_data()
    assert lists(copy.packed_batch()) == [[8, 2, 8]]


@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize("what", ["batch", "batch_size", "cu_seqlens_list", "valid_lengths"])
def test_reading_needs_the_matching_call(kind, what):
    bucket = bucket_of([1], 4)
    (bucket.pack_data if kind == "padded" else bucket.pad_data)()
    with pytest.raises(AssertionError, match=f"call {kind[:3]}.*_data first"):
        getattr(bucket, f"{kind}_{what}")()


def test_a_sequence_longer_than_a_row_is_refused():
    bucket = bucket_of([2, 5], 4)
    for build in (bucket.pad_data, bucket.pack_data, lambda: bucket.pack_data(np.eye(2))):
        with pytest.raises(SettingsError, match="sequence 1 has 5 tokens, more than max_seqlen 4"):
            build()


def test_alignment_never_carries_a_pack_past_max_seqlen():
    bucket = bucket_of([4, 5], 10, 4)
    bucket.pack_data(None, False)
    assert_packed(bucket, [4, 5], [[1], [0]], 4)
    bucket.pack_data(None, True)
    assert_packed(bucket, [4, 5], [[0, 1]], 10)
    with pytest.raises(SettingsError, match=r"column 0 .* pads to 12, past max_seqlen 10"):
        bucket.pack_data([[1], [1]], False)
    with pytest.raises(SettingsError, match=r"sequence 0 .* pads to 12, past max_seqlen 10"):
        bucket_of([9], 10, 4).pack_data(None, False)
    with pytest.raises(SettingsError, match="alignment must be a whole number from 1"):
        bucket_of([9], 10, 0).pack_data(None, False)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0], [0, 0], [0, 1]], "sequence 1 into 0 packs"),
        ([[1, 0], [1, 1], [0, 1]], "sequence 1 into 2 packs"),
        ([[1, 0], [0, 1]], "has 2 rows"),
        ([[1, 0], [0, 1], [0, 1], [1, 0]], "has 4 rows"),
        ([[1], [1], [1]], "column 0 .* has 9 tokens, more than max_seqlen 8"),
        ([[1, 0, 0], [1, 0, 0], [0, 0, 1]], "column 1 .* has no sequence"),
        ([1, 1, 1], "must be a 2-D array"),
        ([[1], [1, 0], [1]], "cannot be read as a 2-D array"),
    ],
)
def test_a_wrong_matrix_is_refused(matrix, message):
    with pytest.raises(SettingsError, match=message):
        bucket_of([2, 3, 4], 8).pack_data(matrix, False)


def test_impossible_sequences_are_refused():
    for valid_tokens in (-1, 4, 1.5, None):
        with pytest.raises(SettingsError, match="valid_tokens must be a whole number from 0 to 3"):
            Bucket(PAD, 8, 1).add_data(np.arange(3), valid_tokens)
    with pytest.raises(SettingsError, match="must hold integers, not float64"):
        Bucket(PAD, 8, 1).add_data(np.ones(3), 3)
    with pytest.raises(SettingsError, match="sequence 1 is empty"):
        bucket_of([2, 0], 8).pack_data()


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, list])
def test_sorting_is_stable_and_takes_what_either_loader_gives(form):
    lengths = random.Random(1).choices(range(4), k=200)
    batch = padded(numbered(lengths)).astype(np.int32)
    rows, found = get_sorted_batch_and_len(form(batch), PAD)
    assert rows.tolist() == batch[sorted(range(200), key=lengths.__getitem__)].tolist()
    assert found.tolist() == sorted(lengths)
    assert (rows.dtype, found.dtype) == (np.int32, np.int64)


def test_a_real_token_that_equals_the_pad_is_kept():
    batch = np.array([[5, 0, 0, 6, 0], [7, 8, 0, 0, 0]])
    assert get_sorted_batch_and_len(batch, 0)[1].tolist() == [2, 4]
    assert get_sorted_batch_and_len(batch, 0, lengths=[5, 3])[1].tolist() == [3, 5]
    inputs, labels = get_input_and_label_buckets(batch, 0, [0, 1], 4, 1, lengths=[5, 3])
    inputs.pack_data()
    labels.pack_data()
    assert lists(inputs.packed_batch()) == [[5, 0, 0, 6], [7, 8]]
    assert lists(labels.packed_batch()) == [[0, 0, 6, 0], [8, 0]]


def test_inputs_stay_with_their_labels_when_real_tokens_equal_the_pad():
    # By their count of values other than 0, the inputs and the labels would sort differently.
    buckets = get_input_and_label_buckets(
        [[0, 1, 0, 2], [3, 0, 0, 0]], 0, [1, 0], 3, 1, lengths=[4, 4]
    )
    for bucket in buckets:
        bucket.pack_data()
    assert lists(buckets[0].packed_batch()) == [[3, 0, 0], [0, 1, 0]]
    assert lists(buckets[1].packed_batch()) == [[0, 0, 0], [1, 0, 2]]


def test_batch_indices_index_as_in_numpy():
    batch = padded(numbered([2, 3]))
    inputs, labels = get_input_and_label_buckets(batch, PAD, [-1, 0, 1], 2, 1)
    inputs.pad_data()
    labels.pad_data()
    assert lists(inputs.padded_batch()) == [[2000, 2001], [1000, PAD], [2000, 2001]]
    assert lists(labels.padded_batch()) == [[2001, 2002], [1001, PAD], [2001, 2002]]
    assert get_input_and_label_buckets(batch, PAD, [], 2, 1)[0].original_batch_size() == 0
    with pytest.raises(IndexError, match="batch_indices"):
        get_input_and_label_buckets(batch, PAD, [2], 2, 1)


@pytest.mark.parametrize("matrix", [None, [[1], [1]], [[1, 0], [0, 1], [0, 1], [0, 1]]])
def test_rows_with_nothing_to_predict_are_skipped_and_counted(matrix):
    with pytest.warns(UserWarning, match="fewer than two tokens"):
        _, labels = get_input_and_label_buckets(padded(numbered([1, 3, 0, 2])), PAD, range(4), 8, 1)
    assert (labels.original_batch_size(), labels.skipped_rows()) == (2, 2)
    labels.pack_data(matrix)
    assert lists(labels.packed_batch()) == [[2001, 2002, 4001]]


def test_fake_batches():
    given = [3, 0, 1]
    batch, lengths = build_fake_batch_and_len(given, 9)
    assert (batch.tolist(), batch.dtype) == ([[9, 9, 9], [0, 9, 9], [0, 0, 0]], np.int64)
    assert (lengths, given) == ([0, 1, 3], [3, 0, 1])
    with pytest.raises(AssertionError, match="pad_token cannot be 0"):
        build_fake_batch_and_len([1], 0)
    with pytest.raises(IndexError, match="empty"):
        build_fake_batch_and_len([], 9)
    with pytest.raises(SettingsError, match=r"fake_seqlens\[1\] is -2"):
        build_fake_batch_and_len([1, -2], 9)


def test_a_plan_packs_every_trainable_row_once():
    rng = random.Random(2)
    for _ in range(200):
        alignment, replicas = rng.choice([1, 4]), rng.randint(1, 4)
        capacity = alignment * rng.randint(2, 12)
        lengths = [rng.randint(2, capacity + 1) for _ in range(rng.randint(24, 60))] + [0, 1]
        rng.shuffle(lengths)
        each = rng.choice([None, (len(lengths) - 2) // replicas])
        if each and each * replicas < len(lengths) - 2:
            lengths = [min(length, capacity // 2 + 1) for length in lengths]
        batch, max_seqlen, labelled = padded(numbered(lengths)), capacity + alignment - 1, []
        plans = plan_packing(lengths, max_seqlen, alignment, replicas=replicas, micro_batches=each)
        assert len(plans) == replicas
        for indices, matrix in plans:
            _, labels = get_input_and_label_buckets(batch, PAD, indices, max_seqlen, alignment)
            labels.pack_data(matrix, False)
            assert each in (None, labels.packed_batch_size())
            labelled += [token for pack in lists(labels.packed_batch()) for token in pack]
        expected = [token for row in numbered(lengths) for token in row[1:]]
        assert sorted(token for token in labelled if token != PAD) == expected


@pytest.mark.parametrize("token_cost", [0, 50_000])
@pytest.mark.parametrize("spare", [None, 0, 2])
def test_a_plan_is_balanced_and_wastes_no_micro_batch(token_cost, spare):
    inputs = np.random.default_rng(3).lognormal(6, 1, 2000).astype(int).clip(1, 4096)
    costs, fewest = inputs * (inputs + token_cost), -(-inputs.sum() // (8 * 8192))
    each = None if spare is None else fewest + spare
    plans = plan_packing(inputs + 1, 8192, replicas=8, micro_batches=each, token_cost=token_cost)
    totals = [costs[indices].sum() for indices, _ in plans]
    assert max(totals) <= 1.01 * costs.sum() / 8
    for indices, matrix in plans:
        assert matrix.shape[1] == each or matrix.shape[1] <= inputs[indices].sum() // 8192 + 2
        packs = costs[indices] @ matrix
        assert packs.max() <= 1.1 * max(packs.mean(), costs[indices].max())


def test_a_plan_that_cannot_be_made_says_why():
    with pytest.raises(SettingsError, match="row 1 gives 9 inputs, and a pack holds 8"):
        plan_packing([9, 10], 10, 4)
    with pytest.raises(SettingsError, match="1 rows of two or more tokens cannot fill 2"):
        plan_packing([5, 1], 8, replicas=2)
    with pytest.raises(SettingsError, match="these rows need 2 on each replica"):
        plan_packing([9, 9, 9], 8, replicas=2, micro_batches=1)

"""GPT-1's datasets. Id `1000 * line + position` tells where each window came from."""

import gzip
import os
import pickle
import random
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from batchring import DataError, SettingsError
from batchring.compat import TokenIDDataset, TokenIDSubset

pytestmark = pytest.mark.filterwarnings(
    "ignore:skipped_lines", "ignore:This DataLoader will create"
)

VOCAB_SIZE, UNK = 10_000_000, 1


@pytest.fixture
def build(tmp_path):
    """build(lengths or bytes, window_size, ...): a dataset. Each content gets a file of its own."""

    def make(content, window_size=3, vocab_size=VOCAB_SIZE, unk=UNK, **options):
        if not isinstance(content, bytes):
            lines = (range(1000 * line, 1000 * line + n) for line, n in enumerate(content))
            content = "".join(" ".join(map(str, line)) + "\n" for line in lines).encode()
        path = tmp_path / f"{hash(content)}-ids.txt"
        if not path.exists():
            path.write_bytes(content)
        return TokenIDDataset(path, window_size, vocab_size, unk, **options)

    return make


def windows(items):
    """Each item's ids, after checking that `y` is `x` moved on by one."""
    found = []
    for x, y, _ in items:
        assert x[1:].tolist() == y[:-1].tolist()
        found.append([*x.tolist(), int(y[-1])])
    return found


def lines_of(items):
    return [window[0] // 1000 for window in windows(items)]


def test_an_item_is_inputs_targets_and_a_mask_of_unknown_inputs(build):
    (item,) = build(b"7 1 0 1\n")
    assert [it.tolist() for it in item] == [[7, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert [it.dtype for it in item] == [torch.int64, torch.int64, torch.float32]
    item[0].zero_()
    assert item[1].tolist() == [1, 0, 1]


def test_each_line_gives_one_window_in_file_order(build):
    rng = random.Random(0)
    lengths = [rng.choice([4, 5, 30, 999]) for _ in range(700)]
    dataset = build(lengths)
    assert len(dataset) == 700
    for line, window in enumerate(windows(dataset)):
        assert window == list(range(window[0], window[0] + 4))
        assert 1000 * line <= window[0] and window[-1] < 1000 * line + lengths[line]
    assert dataset.stats()["cropped_tokens"] == sum(lengths) - 4 * 700


@pytest.mark.parametrize("seed", [None, 5])
def test_starts_are_uniform_and_new_in_each_pass(build, seed):
    random.seed(0)
    dataset = build([8] * 2, seed=seed)
    starts = Counter(window[0] for _ in range(500) for window in windows(dataset))
    assert sorted(starts) == [0, 1, 2, 3, 4, 1000, 1001, 1002, 1003, 1004]
    assert all(65 < count < 135 for count in starts.values())


def test_without_a_seed_the_global_generator_decides(build):
    dataset, runs = build([50] * 20), []
    for seed in (1, 1, 2):
        random.seed(seed)
        runs.append((windows(dataset), windows(TokenIDSubset(dataset, 5))))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[2][0] and runs[0][1] != runs[2][1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_seed_and_an_epoch_decide_a_pass_and_resume_it(build, shuffle):
    dataset, twin, other = (build([50] * 600, seed=it, shuffle=shuffle) for it in (1, 1, 2))
    passes = [windows(dataset) for _ in range(2)]
    passes.append(windows(pickle.loads(pickle.dumps(dataset))))
    assert passes[0] != passes[1] != passes[2] and passes[0] != windows(other)
    twin.set_epoch(1, skip=333)
    assert [windows(twin), windows(twin)] == [passes[1][333:], passes[2]]
    orders = [[window[0] // 1000 for window in it] for it in passes]
    assert all(sorted(order) == list(range(600)) for order in orders)
    assert (orders[0] != orders[1]) == shuffle


def test_a_short_line_is_named_skipped_or_given_a_shorter_window(build):
    content = b"1 2 3 4\n\n5 6 7\n8\n9 1\n"
    with pytest.raises(DataError, match="line 3: the line has 3 ids, and a window of 3 needs 4"):
        build(content)
    with pytest.warns(UserWarning, match="skipped_lines=3"):
        skipping = build(content, short_lines="skip")
    assert (len(skipping), windows(skipping)) == (1, [[1, 2, 3, 4]])
    counts = {"lines": 4, "blank_lines": 1, "skipped_lines": 3, "skipped_tokens": 6}
    assert counts.items() <= skipping.stats().items()
    shrinking = build(content, short_lines="shrink")
    assert (len(shrinking), windows(shrinking)) == (3, [[1, 2, 3, 4], [5, 6, 7], [9, 1]])


@pytest.mark.parametrize("short_lines", ["skip", "shrink"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_covering_windows_reach_every_target(build, short_lines, shuffle):
    rng = random.Random(1)
    lengths = [rng.choice([0, 1, 2, 7, 8, 9, 15, 16, 900]) for _ in range(300)]
    dataset = build(lengths, 7, windows="cover", short_lines=short_lines, shuffle=shuffle)
    found, least = windows(dataset), 2 if short_lines == "shrink" else 8
    targets = [id for window in found for id in window[1:]]
    expected = [
        1000 * line + at for line, n in enumerate(lengths) if n >= least for at in range(1, n)
    ]
    assert len(found) == len(dataset) == sum(-(-(n - 1) // 7) for n in lengths if n >= least)
    if short_lines == "shrink":
        assert sorted(targets) == expected
    else:
        assert (sorted(set(targets)), set(map(len, found))) == (expected, {8})


def test_files_as_people_save_them(build):
    content = b"\xef\xbb\xbf 1\t2  3 4 \r\n\r\n5 6 7 8"
    assert windows(build(content)) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert (len(build(b"")), windows(build(b"", shuffle=True))) == (0, [])


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("x", '"x" is not'),
        ("1.5", '"1.5" is not'),
        ("-1", "id -1 is outside"),
        ("9", "id 9 is outside"),
    ],
)
def test_a_bad_field_is_found_wherever_it_stands(build, field, cause):
    with pytest.raises(DataError, match=f"ids.txt, line 2: .*{cause}"):
        build(f"1 2 3 4\n{'1 ' * 5000}{field}\n".encode(), vocab_size=9)


def test_ids_outside_the_vocabulary_become_unk_on_request(build):
    dataset = build(b"8 9 -1 5000000000\n", vocab_size=9, map_to_unk=True)
    assert [it.tolist() for it in next(iter(dataset))] == [[8, 1, 1], [1, 1, 1], [0, 1, 1]]
    assert dataset.stats()["replaced_ids"] == 3


def test_a_folder_is_read_file_after_file(tmp_path):
    for line in range(3):
        (tmp_path / f"{line}.txt").write_text(f"{1000 * line} 5\n" * 2)
    assert lines_of(TokenIDDataset(tmp_path, 1, VOCAB_SIZE, UNK)) == [0, 0, 1, 1, 2, 2]


def test_no_ids_are_kept_and_a_changed_file_is_noticed(build, tmp_path):
    dataset = build([4] * 9000)
    (path,) = tmp_path.iterdir()
    pickled = pickle.dumps(dataset)
    assert len(pickled) < path.stat().st_size / 50
    os.utime(path, (0, 0))
    for copy in (dataset, pickle.loads(pickled)):
        with pytest.raises(DataError, match=r"modified|changed"):
            list(copy)


def test_a_file_that_cannot_be_read_in_parts_is_refused(build):
    with pytest.raises(DataError, match="compressed"):
        build(gzip.compress(b"1 2 3 4\n"))


def test_collate_stacks_and_collate_padded_pads_with_unk(build):
    dataset = build(b"2 3 4 5\n6 1 7 8\n8 9\n", short_lines="shrink")
    items = list(dataset)
    x, y, ignore = TokenIDDataset.collate(items[1::-1])
    assert (x.tolist(), y.tolist()) == ([[6, 1, 7], [2, 3, 4]], [[1, 7, 8], [3, 4, 5]])
    assert (ignore.tolist(), ignore.dtype) == ([[0, 1, 0], [0, 0, 0]], torch.float32)
    for batch in ([], items):
        with pytest.raises(SettingsError, match="windows of one length"):
            TokenIDDataset.collate(batch)
    (batch,) = DataLoader(dataset, 3, collate_fn=dataset.collate_padded)
    assert [it[2].tolist() for it in batch] == [[8, UNK, UNK], [9, UNK, UNK], [0, 1, 1]]
    assert [it.dtype for it in batch] == [torch.int64, torch.int64, torch.float32]


def test_a_subset_keeps_its_lines_and_draws_new_windows(build):
    random.seed(0)
    dataset = build([50] * 40)
    subset = TokenIDSubset(dataset, 30)
    first, second = list(subset), list(subset)
    assert len(subset) == len(set(lines_of(first))) == 30
    assert lines_of(first) == lines_of(second) != sorted(lines_of(first))
    assert windows(first) != windows(second)
    assert (subset.window_size, subset.vocab_size, subset.unk) == (3, VOCAB_SIZE, UNK)
    assert set(lines_of(TokenIDSubset(subset, 20))) < set(lines_of(first))
    assert lines_of(pickle.loads(pickle.dumps(subset))) == lines_of(first)
    assert list(TokenIDSubset(dataset, 0)) == []
    for size in (-1, 41):
        with pytest.raises(ValueError, match="size must be a whole number from 0 to 40"):
            TokenIDSubset(dataset, size)


@pytest.mark.parametrize(("count", "size"), [(1, 1), (7, 3), (7, 6), (7, 7), (12, 4), (50, 7)])
def test_seeded_subsets_cover_every_line_before_any_repeats(build, count, size):
    dataset = build([4] * count, seed=3)
    subsets = [lines_of(TokenIDSubset(dataset, size)) for _ in range(count)]
    assert all(len(set(subset)) == size for subset in subsets)
    series = [line for subset in subsets for line in subset]
    cycles = [series[start : start + count] for start in range(0, len(series), count)]
    assert all(sorted(cycle) == list(range(count)) for cycle in cycles)
    assert count < 12 or cycles[0] != cycles[1]
    resumed = build([4] * count, seed=3)
    assert lines_of(TokenIDSubset(resumed, size, epoch=count // 2)) == subsets[count // 2]
    assert count == 1 or lines_of(TokenIDSubset(resumed, size)) == subsets[count // 2 + 1]


def test_a_subset_by_length_prefers_long_lines_in_proportion(build):
    dataset = build([10, 30, 60], seed=0)
    drawn = Counter(lines_of(TokenIDSubset(dataset, 1, by_length=True))[0] for _ in range(500))
    assert [drawn[line] for line in range(3)] == pytest.approx([50, 150, 300], abs=30)
    assert sorted(lines_of(TokenIDSubset(dataset, 3, by_length=True))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("tail", "lengths", "counts"),
    [("repeat", [4] * 3, (2, 0)), ("drop", [3] * 3, (0, 1)), ("uneven", [4, 3, 3], (0, 0))],
)
def test_ranks_share_one_pass(build, tail, lengths, counts):
    whole = windows(build([9] * 10, shuffle=True))
    for rank in range(3):
        dataset = build([9] * 10, shuffle=True, rank=rank, world_size=3, tail=tail)
        assert len(dataset) == lengths[rank]
        assert windows(dataset) == (whole * 2)[rank::3][: lengths[rank]]
        assert (dataset.stats()["repeated_items"], dataset.stats()["tail_items"]) == counts


def test_the_launchers_ranks_split_one_subset_without_being_given_a_seed(build, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        shares += lines_of(TokenIDSubset(build([4] * 30), 30))
    assert sorted(shares) == list(range(30))
    assert len(build([4] * 30, rank=0, world_size=1)) == 30


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_each_pass_and_move_on_to_the_next(build, persistent):
    dataset, alone = (build([50] * 11, seed=1, shuffle=True) for _ in range(2))
    passes = [windows(alone) for _ in range(4)]
    loader = DataLoader(
        dataset, None, num_workers=3, persistent_workers=persistent, multiprocessing_context="fork"
    )
    for epoch in range(2):
        # The same seed for both sets of workers must not make them one.
        torch.manual_seed(0)
        assert windows(loader) == passes[epoch]
    next(iter(loader))
    assert windows(loader) == passes[3]
    dataset.set_epoch(1, skip=4)
    assert windows(loader) == passes[1][4:]
    assert windows(dataset) == passes[2]


def test_unseeded_workers_yield_each_line_once_with_new_windows(build):
    loader = DataLoader(build([500] * 9), None, num_workers=2, multiprocessing_context="fork")
    first, second = list(loader), list(loader)
    assert lines_of(first) == lines_of(second) == list(range(9))
    assert windows(first) != windows(second)


def test_two_loaders_at_once_each_get_one_whole_pass(build):
    loader = DataLoader(build([4] * 20, shuffle=True), None, num_workers=2)
    for items in [iter(loader), iter(loader)]:
        assert sorted(lines_of(items)) == list(range(20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_size": 0}, "window_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"windows": "all"}, "windows must be one of"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"map_to_unk": True, "unk": -1}, "needs an unk below vocab_size"),
    ],
)
def test_impossible_settings_are_refused(build, arguments, message):
    with pytest.raises(SettingsError, match=message):
        build([4], **arguments)

"""GPT-1's datasets: windows from a file with one line of token ids for each sample."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from .._distributed import distributed_place
from .._errors import SettingsError
from .._settings import Path
from . import _checks
from ._checks import MAX_INTEGER
from ._core import Ints, call, cut
from ._epochs import Epochs, Start
from ._files import IndexedFiles, absolute, announce

Item: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_MAX_SEED = 2**64 - 1
# One call reads no more than this many windows, and about no more than this many ids.
_WINDOWS_AT_ONCE, _IDS_AT_ONCE = 256, 1 << 16


class TokenIDDataset(IterableDataset):  # type: ignore[misc]
    """Yields `(x, y, ignore)` for one random window of each line, in file order.

    `y` is `x` moved on by one id, and `ignore` is 1.0 where `x` equals `unk`. The file is checked
    and indexed once and is not held in memory. A pass is split among DataLoader workers and ranks.

    `seed` makes each pass a function of its epoch; without it windows come from `random`.
    `shuffle` visits the lines in a new order each epoch. `windows="cover"` yields as many windows
    as cover each line. A line too short for a window is an error, is skipped, or gives a shorter
    window, as `short_lines` says. `map_to_unk` replaces ids outside the vocabulary, which are
    otherwise an error. `tail` says what happens to the items that do not divide among the ranks.
    """

    def __init__(
        self,
        datapath: Path,
        window_size: int,
        vocab_size: int,
        unk: int,
        *,
        seed: int | None = None,
        shuffle: bool = False,
        windows: Literal["random", "cover"] = "random",
        short_lines: Literal["fail", "skip", "shrink"] = "fail",
        map_to_unk: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Literal["repeat", "drop", "uneven"] = "repeat",
    ) -> None:
        self.window_size = _checks.whole("window_size", window_size, 1, 2**30)
        self.vocab_size = _checks.whole("vocab_size", vocab_size, 1, 2**32)
        self.unk = _checks.token("unk", unk)
        self._seed = None if seed is None else _checks.whole("seed", seed, 0, _MAX_SEED)
        self._shuffle = bool(shuffle)
        self._tail = _checks.choice("tail", tail, "repeat", "drop", "uneven")
        self._given_place = {"rank": rank, "world_size": world_size}
        self._parents_place = (0, 0)
        self._place()
        cutting = {
            "size": self.window_size,
            "vocab_size": self.vocab_size,
            "unk": self.unk,
            "map_to_unk": bool(map_to_unk),
            "cover": _checks.choice("windows", windows, "random", "cover") == "cover",
            "short_lines": _checks.choice("short_lines", short_lines, "fail", "skip", "shrink"),
        }
        path = absolute("datapath", datapath, pattern=True)
        self._files = IndexedFiles({"path": path, "items": {"windows": cutting}})
        self._begin(members=None)
        announce(self._files.stats, {"skipped_lines": "these lines are too short for a window"})

    @staticmethod
    def collate(batch: Sequence[Item]) -> Item:
        """Stack items of one length into three tensors of `[batch, window_size]`."""
        if len(sizes := {len(item[0]) for item in batch}) != 1:
            raise SettingsError(
                f"collate needs windows of one length, and got {sorted(sizes)}: "
                "collate_padded takes unequal ones"
            )
        x, y, ignore = map(torch.stack, zip(*batch, strict=True))
        return x, y, ignore

    def collate_padded(self, batch: Sequence[Item]) -> Item:
        """Pad to the longest window and stack: `x` and `y` with `unk`, and `ignore` with 1."""
        if not batch:
            raise SettingsError("collate_padded needs at least one window")
        columns = zip(zip(*batch, strict=True), (self.unk, self.unk, 1), strict=True)
        x, y, ignore = (pad_sequence(list(it), True, padding) for it, padding in columns)
        return x, y, ignore

    def set_epoch(self, epoch: int, *, skip: int = 0) -> None:
        """Make the next pass that of `epoch`, without this rank's first `skip` items.

        Passes count up from there on their own. This needs a `seed` to have any effect on windows.
        """
        epoch = _checks.whole("epoch", epoch, 0, MAX_INTEGER)
        self._epochs.set(Start(epoch, _checks.whole("skip", skip, 0, len(self))))

    def stats(self) -> dict[str, int]:
        """What the file holds, and what a pass over all ranks repeats or leaves out."""
        surplus = self._positions_of_all_ranks(self._place()[1]) - self._count
        ends = {"repeated_items": max(surplus, 0), "tail_items": max(-surplus, 0)}
        return self._files.stats | {"items": self._count} | ends

    def __len__(self) -> int:
        """The items of one pass on this rank."""
        return len(self._positions())

    def __iter__(self) -> Iterator[Item]:
        # Not a generator, so that a worker joins its pass even if it is never asked for an item.
        epoch, skip = self._epochs.begin()
        positions = self._positions()[skip:]
        if worker := get_worker_info():
            positions = positions[worker.id :: worker.num_workers]
        seed = self._agreed_seed()
        this_pass = {
            "seed": random.getrandbits(64) if seed is None else seed,
            "epoch": 0 if seed is None else epoch,
            "shuffle": self._shuffle,
            "count": self._count,
        }
        return self._read(this_pass, positions)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group. A saved copy may be loaded by any rank.
        place = (0, 0) if get_spawning_popen() is None else self._known_place()
        return self.__dict__ | {"_parents_place": place}

    def _begin(self, members: Ints | None) -> None:
        """`members` are the file's items that this dataset has, if it has not all."""
        self._members = np.empty(0, np.int64) if members is None else members
        self._count = self._files.count if members is None else len(members)
        self._epochs = Epochs(Start(0, 0))
        self._subsets_by_size: Counter[int] = Counter()

    def _read(self, this_pass: dict[str, int], positions: range) -> Iterator[Item]:
        step = min(_WINDOWS_AT_ONCE, 1 + _IDS_AT_ONCE // self.window_size)
        for start in range(0, len(positions), step):
            some = positions[start : start + step]
            *fields, sizes = self._files.call("windows", this_pass, self._members, some).arrays()
            tensors = (map(torch.from_numpy, cut(field, sizes)) for field in fields)
            yield from zip(*tensors, strict=True)

    def _known_place(self) -> tuple[int, int]:
        place = distributed_place()
        return place if place[1] or not get_worker_info() else self._parents_place

    def _place(self) -> tuple[int, int]:
        """The rank and world size, found late: a dataset may be built before its process group."""
        known = self._known_place()
        arguments = {"given": self._given_place, "known": known if known[1] else None}
        rank, world_size = call("place", arguments).value()
        return rank, world_size

    def _agreed_seed(self) -> int | None:
        """The seed, or None for a random one. Shuffling workers, and ranks, must share one."""
        needs_one = self._shuffle or self._place()[1] > 1
        return 0 if self._seed is None and needs_one else self._seed

    def _positions_of_all_ranks(self, world_size: int) -> int:
        change = {"repeat": -self._count % world_size, "drop": -(self._count % world_size)}
        return self._count + change.get(self._tail, 0)

    def _positions(self) -> range:
        rank, world_size = self._place()
        return range(rank, self._positions_of_all_ranks(world_size), world_size)


class TokenIDSubset(TokenIDDataset):
    """`size` of a dataset's items, drawn once, without replacement and in random order.

    The subsets of a seeded dataset, numbered by `epoch` or else as they are built, go through all
    its items before any comes again. With `by_length` each is instead a new draw, in which a line's
    chance goes with its length.
    """

    def __init__(
        self,
        dataset: TokenIDDataset,
        size: int,
        *,
        epoch: int | None = None,
        by_length: bool = False,
    ) -> None:
        if not isinstance(dataset, TokenIDDataset):
            raise SettingsError(f"dataset must be a TokenIDDataset, not a {type(dataset).__name__}")
        size = _checks.whole("size", size, 0, dataset._count)
        seed = dataset._agreed_seed()
        if epoch is not None:
            epoch, seed = _checks.whole("epoch", epoch, 0, MAX_INTEGER), seed or 0
        elif seed is not None:
            epoch = dataset._subsets_by_size[size]
        draw = {
            "seed": random.getrandbits(64) if seed is None else seed,
            "number": epoch or 0,
            "size": size,
            "count": dataset._count,
            "by_length": bool(by_length),
        }
        reply = dataset._files.call("subset", draw, dataset._members, long=True)
        if epoch is not None:
            dataset._subsets_by_size[size] = epoch + 1
        self.__dict__.update(dataset.__dict__)
        self._seed = None if seed is None else reply.value()["seed"]
        self._begin(members=reply.arrays()[0])

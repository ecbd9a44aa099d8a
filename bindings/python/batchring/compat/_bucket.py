"""Hetu's buckets: sequences that are padded one to a row, or packed several to a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks
from ._checks import Refused
from ._core import Ints, call, cut

_NO_MARKS = (np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass
class _Rows:
    tokens: list[Ints]
    cu_seqlens: list[NDArray[np.int32]]
    valid_lengths: list[int]

    def loss_masks(self) -> list[NDArray[np.float32]]:
        rows = zip(self.tokens, self.valid_lengths, strict=True)
        return [(np.arange(row.size) < valid).astype(np.float32) for row, valid in rows]


class Bucket:
    """Collects sequences, then pads or packs them. Every row that comes out is int64."""

    def __init__(self, pad_token: int, max_seqlen: int, alignment: int) -> None:
        self._pad_token = pad_token
        self._max_seqlen = max_seqlen
        self._alignment = alignment
        self._sequences: list[NDArray[Any]] = []
        self._skipped: list[int] = []
        self._padded: _Rows | None = None
        self._packed: _Rows | None = None

    def add_data(self, padded_sequence: ArrayLike, valid_tokens: int) -> None:
        """Store a view of the first `valid_tokens` elements."""
        sequence = _checks.array("padded_sequence", padded_sequence, 1)
        count = _checks.whole("valid_tokens", valid_tokens, 0, sequence.size)
        self._sequences.append(sequence[:count])

    def pad_data(self) -> None:
        """Give each sequence a row of `max_seqlen`, in the order they were added."""
        self._padded = self._build("one_each", static_shape=True, fullest_first=False)

    def pack_data(
        self,
        batching_option_matrix: ArrayLike | None = None,
        static_shape: bool = False,
        sorted: bool = True,
    ) -> None:
        """Pack the sequences: by the matrix's columns, or greedily if there is none.

        A pack is padded to a multiple of `alignment`, or with `static_shape` to `max_seqlen`.
        `sorted` puts the packs with the most real tokens first; equal ones keep their order.
        """
        if not self._sequences:
            raise Refused("the bucket is empty, so there is nothing to pack: call add_data first")
        if batching_option_matrix is None:
            self._packed = self._build("greedy", static_shape, sorted)
            return
        matrix = self._fit(batching_option_matrix)
        grouping = {"matrix": {"columns": matrix.shape[1]}}
        self._packed = self._build(grouping, static_shape, sorted, matrix.nonzero())

    def original_batch_size(self) -> int:
        return len(self._sequences)

    def skipped_rows(self) -> int:
        """Rows of fewer than two tokens that `get_input_and_label_buckets` left out."""
        return len(self._skipped)

    def padded_batch_size(self) -> int:
        return len(self.padded_batch())

    def padded_batch(self) -> list[Ints]:
        return _built(self._padded, "pad_data").tokens

    def padded_cu_seqlens_list(self) -> list[NDArray[np.int32]]:
        """Each row's boundaries, laid out as those of a pack."""
        return _built(self._padded, "pad_data").cu_seqlens

    def padded_valid_lengths(self) -> list[int]:
        """Each row's tokens before its padding."""
        return _built(self._padded, "pad_data").valid_lengths

    def padded_loss_masks(self) -> list[NDArray[np.float32]]:
        """For each row, 1 on real tokens and 0 on padding."""
        return _built(self._padded, "pad_data").loss_masks()

    def packed_batch_size(self) -> int:
        return len(self.packed_batch())

    def packed_batch(self) -> list[Ints]:
        return _built(self._packed, "pack_data").tokens

    def packed_cu_seqlens_list(self) -> list[NDArray[np.int32]]:
        """Each pack's boundaries from 0 to its width. Padding counts as one more sequence."""
        return _built(self._packed, "pack_data").cu_seqlens

    def packed_valid_lengths(self) -> list[int]:
        """Each pack's tokens before its padding."""
        return _built(self._packed, "pack_data").valid_lengths

    def packed_loss_masks(self) -> list[NDArray[np.float32]]:
        """For each pack, 1 on real tokens and 0 on padding."""
        return _built(self._packed, "pack_data").loss_masks()

    def _fit(self, given: ArrayLike) -> NDArray[Any]:
        """The matrix with one row for each stored sequence."""
        matrix = _checks.array("batching_option_matrix", given, 2, kinds="biuf")
        if self._skipped and len(matrix) == len(self._sequences) + len(self._skipped):
            # An outside planner does not know which rows were skipped.
            kept = np.delete(matrix, self._skipped, axis=0)
            matrix = kept[:, kept.any(axis=0) | ~matrix.any(axis=0)]
        if len(matrix) != len(self._sequences):
            raise Refused(
                f"batching_option_matrix has {len(matrix)} rows, and needs one for each of "
                f"the bucket's {len(self._sequences)} sequences"
            )
        return matrix

    def _build(
        self,
        grouping: str | Mapping[str, object],
        static_shape: bool,
        fullest_first: bool,
        marks: tuple[NDArray[Any], ...] = _NO_MARKS,
    ) -> _Rows:
        max_seqlen = _checks.whole("max_seqlen", self._max_seqlen, 1)
        alignment = max_seqlen if static_shape else _checks.whole("alignment", self._alignment, 1)
        packing = {
            "max_seqlen": max_seqlen,
            "alignment": alignment,
            "grouping": grouping,
            "fullest_first": bool(fullest_first),
        }
        lengths = np.fromiter(map(len, self._sequences), np.int64, len(self._sequences))
        reply = call("pack", packing, lengths, *marks)
        pieces, counts, boundaries, valid_lengths = reply.arrays()
        pads = np.full(
            -pieces.min(initial=0), _checks.token("pad_token", self._pad_token), np.int64
        )
        sequences, tokens = self._sequences, []
        for pack in cut(pieces, counts):
            parts = [sequences[it] if it >= 0 else pads[:-it] for it in pack.tolist()]
            tokens.append(np.concatenate(parts, dtype=np.int64))
        return _Rows(tokens, cut(boundaries, counts + 1), valid_lengths.tolist())


def _built(rows: _Rows | None, method: str) -> _Rows:
    if rows is None:
        raise Refused(f"there is nothing to read yet: call {method} first")
    return rows

"""A batch: its arrays, position and counts."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from . import _adapters, _guard, _megatron, _native
from ._pinned import PinnedSlot


# Lightning rebuilds a batch to cast its tensors. It can rebuild a dataclass, but not this mapping.
@dataclass(slots=True, eq=False, repr=False)
class Batch(Mapping[str, Any]):
    """A mapping from field name to array, with the batch's position and counts as attributes.

    The arrays are views of shared memory. Any of them, or any slice of one, may be kept and
    written to: the daemon leaves the slot alone until the last is gone.
    """

    _arrays: dict[str, Any]
    _counts: tuple[int, ...]
    _reader: _adapters.Reader
    # With the last three counts, it gives the state: see src/client/bookmark.rs.
    _bookmark: bytes = b""
    _pinned: PinnedSlot | None = None

    # Mapping's own would compare arrays with ==, which has no truth value.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __getitem__(self, name: str) -> Any:
        try:
            array = self._arrays[name]
        except KeyError:
            raise KeyError(f"{name!r} is not among this loader's fields, {list(self)}") from None
        if name == "input_ids":
            self._watch(array)
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shapes = {name: list(getattr(array, "shape", ())) or "" for name, array in self.items()}
        fields = ", ".join(f"{name}{shape}" for name, shape in shapes.items())
        return f"<Batch epoch {self.epoch}, step {self.step}.{self.micro_step}: {fields}>"

    @property
    def epoch(self) -> int:
        """The epoch of the step's first row."""
        return self._counts[0]

    @property
    def step(self) -> int:
        """The optimizer step, from 0 in each epoch; under `repeat` it keeps counting."""
        return self._counts[1]

    @property
    def micro_step(self) -> int:
        """This batch's number in its step."""
        return self._counts[2]

    @property
    def ends_step(self) -> bool:
        """Whether this is the step's last batch."""
        return bool(self._counts[3])

    @property
    def max_seqlen(self) -> int:
        """The longest segment, padding included."""
        return self._counts[4]

    @property
    def num_rows(self) -> int:
        """Rows that are not filler. They come first."""
        return self._counts[5]

    @property
    def num_tokens(self) -> int:
        """Tokens that are not padding."""
        return self._counts[6]

    @property
    def num_targets(self) -> int:
        """Tokens to predict in this batch."""
        return self._counts[7]

    @property
    def step_targets(self) -> int:
        """Tokens to predict in the whole step, over all ranks."""
        return self._counts[8]

    @property
    def state(self) -> dict[str, Any]:
        """The loader's state after this batch, however far the loader has been read since."""
        return _native.state_after(self._bookmark, self._counts[-3:])

    @property
    def step_weight(self) -> float:
        """The sum of `loss_mask` in the whole step, over all ranks."""
        return self._counts[9]

    @property
    def is_weighted(self) -> bool:
        """Whether the step's `loss_mask` may hold other values than 0 and 1."""
        return bool(self._counts[10])

    @property
    def step_pairs(self) -> int:
        """Preference pairs in the whole step, over all ranks."""
        return self._counts[11]

    @property
    def _has_margin(self) -> bool:
        """Whether a pair of the whole step has a margin that `ignore_fields` does not name."""
        return bool(self._counts[12])

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """This batch as torch tensors on `device`. What is there already is not copied."""
        if non_blocking and self._pinned:
            non_blocking = self._pinned.wait_for_copy_to(device)
        return replace(self, _arrays=_adapters.moved(self._arrays, device, non_blocking))

    def for_transformers(self, *, flatten: bool = False) -> dict[str, Any]:
        """Arguments with which a transformers model treats each document as if it were alone.

        The model must have been through `batchring.hf.prepare_model`. Its loss is then this batch's
        share of the step's, for ranks that average their gradients. If the targets have weights,
        they come as `loss_mask`, which such a model applies. Pairs come without labels.
        `flatten` joins the rows into one and adds `seq_idx`, for state-space and hybrid models.
        """
        inputs = _adapters.for_transformers(self, self._reader, flatten)
        self._watch(inputs["input_ids"])
        return inputs

    def for_varlen(self, kernel: Literal["flash-attn", "torch"] = "flash-attn") -> dict[str, Any]:
        """What follows q, k and v in `flash_attn_varlen_func`, or in torch's `varlen_attn`."""
        return _adapters.for_varlen(self, self._reader, kernel)

    def for_flex(self) -> Any:
        """The `BlockMask` for `flex_attention`. The loader's fields must include `block_mask`."""
        return _adapters.for_flex(self, self._reader)

    def for_megatron(
        self, *, cp_rank: int | None = None, cp_size: int | None = None
    ) -> dict[str, Any]:
        """The batch as Megatron's data sets give it, with shifted labels and boundaries by row.

        With `cp_rank` and `cp_size`, that rank's share of every document, as its models take it.
        """
        if cp_rank is None and cp_size is None:
            return _megatron.by_row(self, self._reader)
        return _megatron.share(self, self._reader, cp_rank, cp_size)

    def _watch(self, ids: Any) -> None:
        if _guard.MODELS_MODULE in sys.modules:
            _guard.watch(ids, partial(_adapters.note, self, self._reader, ids))

    def _with_field(self, name: str, array: Any) -> "Batch":
        return replace(self, _arrays={**self._arrays, name: array})

    def _averaged_over(self, batches: int) -> "Batch":
        """This batch, for a trainer that divides each loss by the number of batches in a step."""
        return replace(self, _reader={**self._reader, "averaged_batches": batches})

"""A batch: its arrays, place and counts."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from . import _adapters


class Batch(Mapping[str, Any]):
    """A mapping from field name to array, with the batch's place and counts as attributes.

    The arrays are views of shared memory. Any of them, or any slice of one, may be kept and
    written to: the daemon leaves the slot alone until the last is gone.
    """

    __slots__ = ("_arrays", "_counts", "_reader")

    # Mapping's own would compare arrays with ==, which has no truth value.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, arrays: dict[str, Any], counts: tuple[int, ...], reader: _adapters.Reader
    ) -> None:
        self._arrays, self._counts, self._reader = arrays, counts, reader

    def __getitem__(self, name: str) -> Any:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"{name!r} is not among this loader's fields, {list(self)}") from None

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

    def for_transformers(self, *, flatten: bool = False) -> dict[str, Any]:
        """Arguments with which a transformers model treats each document as if it were alone.

        Its loss is then this batch's share of the step's, for ranks that average their gradients.
        `flatten` joins the rows into one and adds `seq_idx`, for state-space and hybrid models.
        """
        return _adapters.for_transformers(self, self._reader, flatten)

    def for_varlen(self, kernel: Literal["flash-attn", "torch"] = "flash-attn") -> dict[str, Any]:
        """What follows q, k and v in `flash_attn_varlen_func`, or in torch's `varlen_attn`."""
        return _adapters.for_varlen(self, self._reader, kernel)

    def for_flex(self) -> Any:
        """The `BlockMask` for `flex_attention`. The loader's fields must include `block_mask`."""
        return _adapters.for_flex(self, self._reader)

    def for_megatron(self) -> dict[str, Any]:
        """The batch under Megatron's names, with shifted labels and boundaries by row."""
        return _adapters.for_megatron(self, self._reader)

    def _with_field(self, name: str, array: Any) -> "Batch":
        return Batch({**self._arrays, name: array}, self._counts, self._reader)

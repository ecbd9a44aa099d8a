"""A `datasets.Dataset` as an entry of `data`: its own Arrow files, or else a copy in memory.

A Dataset is a table, perhaps put together from several files, and perhaps a list of its rows. The
entry's `views` say which columns and rows of each file it shows.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np

from ._errors import SettingsError

# The daemon decodes a batch whole, and shuffles batch by batch.
ROWS_A_BATCH = 1000


class Dataset(Protocol):
    """Stands for `datasets.Dataset` in type annotations."""

    @property
    def cache_files(self) -> list[Any]: ...


@dataclass
class Part:
    """Some consecutive rows of a file, with the file's name for each column."""

    path: str
    rows: range
    columns: dict[str, str]


def is_dataset(value: object) -> bool:
    """Whether `value` is any kind of data set, even one to refuse. `datasets` is not imported."""
    # Many projects have a package of their own named `datasets`, so the module's name tells.
    modules = {"datasets.arrow_dataset", "datasets.dataset_dict", "datasets.iterable_dataset"}
    return any(kind.__module__ in modules for kind in type(value).__mro__)


def resolve(data: Any, keeps_order: bool, copies: list[BinaryIO]) -> Any:
    """`data` with an entry for each Dataset. The files added to `copies` must stay open."""
    if is_dataset(data):
        return entry_of(data, keeps_order, copies)
    if isinstance(data, Mapping) and is_dataset(data.get("path")):
        return {**data, **entry_of(data["path"], keeps_order, copies)}
    if isinstance(data, (Sequence, Iterator)) and not isinstance(data, (str, bytes)):
        given = list(data)
        entries = [resolve(entry, keeps_order, copies) for entry in given]
        return in_given_order(given, entries, copies) if keeps_order else entries
    return data


def in_given_order(given: list[Any], entries: list[Any], copies: list[BinaryIO]) -> list[Any]:
    """A source's files are read in the order of their names, which Datasets do not choose."""
    sets = {at: it.get("path") if isinstance(it, Mapping) else it for at, it in enumerate(given)}
    sets = {at: it for at, it in sets.items() if is_dataset(it) and "weight" not in entries[at]}
    names = [
        os.fsencode(view.get("name", path))
        for at in sets
        for path, view in zip(entries[at]["path"], entries[at]["views"], strict=True)
    ]
    if names == sorted(set(names)):
        return entries
    for at, dataset in sets.items():
        entry = entries[at]
        if "name" not in entry["views"][0]:
            copy = view_of_copy(dataset, copies)
            entry.update(path=list(copy), views=list(copy.values()))
        entry["views"][0]["name"] = f"{at:06}-{entry['views'][0]['name']}"
    return entries


def close(copies: list[BinaryIO]) -> None:
    for copy in copies:
        copy.close()


def entry_of(dataset: Any, keeps_order: bool, copies: list[BinaryIO]) -> dict[str, Any]:
    if isinstance(dataset, Mapping):
        raise SettingsError(f"data: choose one of the data set's splits {list(dataset)}")
    if not hasattr(dataset, "data"):
        raise SettingsError(
            "data: an IterableDataset has no order to resume in: give its files, "
            "or load it without streaming"
        )
    if dataset.format["type"] == "custom":
        raise SettingsError("data: a Dataset's transform would not be run: apply it with map")
    if not len(dataset):
        raise SettingsError("data: the Dataset has no rows")
    views = views_in_place(dataset, keeps_order) or view_of_copy(dataset, copies)
    return {"path": list(views), "views": list(views.values()), "format": "arrow"}


def views_in_place(dataset: Any, keeps_order: bool) -> dict[str, Any] | None:
    """A view of each of the Dataset's files, if reading each once, in order of path, gives it."""
    parts = parts_of(dataset.data)
    if not parts:
        return None
    rows = np.arange(len(dataset.data))
    if dataset._indices is not None:
        rows = dataset._indices.column(0).to_numpy().astype(np.int64)
    paths = [os.fsencode(part.path) for part in parts]
    is_in_order = paths == sorted(paths) and bool((np.diff(rows) > 0).all())
    is_shown = np.zeros(len(dataset.data), dtype=bool)
    is_shown[rows] = True
    has_repeats = is_shown.sum() < len(rows) or len(set(paths)) < len(paths)
    if has_repeats or (keeps_order and not is_in_order):
        return None
    ends = np.cumsum([len(part.rows) for part in parts])
    views = {}
    for part, shown in zip(parts, np.split(is_shown, ends[:-1]), strict=True):
        if shown.any():
            bits = np.packbits(np.pad(shown, (part.rows.start, 0)), bitorder="little")
            views[part.path] = {
                "columns": part.columns,
                "rows": zlib.compress(bits.tobytes()).hex(),
            }
    return views


def parts_of(table: Any) -> list[Part] | None:
    """The table's parts, or None if some of it is in memory or differs from its file."""
    from datasets.table import MemoryMappedTable

    parts = []
    for block, *beside in getattr(table, "blocks", [[table]]):
        if beside or not isinstance(block, MemoryMappedTable):
            return None
        if not (part := part_of(block)):
            return None
        parts.append(part)
    return parts


def part_of(block: Any) -> Part | None:
    """The part of its file that a block shows, or None unless its steps only chose or renamed."""
    import pyarrow as pa

    with pa.memory_map(block.path) as file:
        in_file = pa.ipc.open_stream(file).read_all()
    rows, columns = range(len(in_file)), {name: name for name in in_file.column_names}
    for step, arguments, options in block.replays:
        given = [*arguments, *options.values()]
        if step == "slice" and list(options) in ([], ["length"], ["offset", "length"]):
            rows = rows[given[0] :][: given[1] if len(given) > 1 else None]
        elif step == "rename_columns" and isinstance(given[0], list):
            columns = dict(zip(given[0], columns.values(), strict=True))
        elif step == "drop":
            columns = {shown: name for shown, name in columns.items() if shown not in given[0]}
        elif step == "select" and all(isinstance(name, str) for name in given[0]):
            columns = {shown: columns[shown] for shown in given[0]}
        elif step not in ("replace_schema_metadata", "cast"):
            return None
    types = {shown: in_file.schema.field(name).type for shown, name in columns.items()}
    is_unchanged = types == {field.name: field.type for field in block.schema}
    return Part(os.path.abspath(block.path), rows, columns) if is_unchanged else None


def view_of_copy(dataset: Any, copies: list[BinaryIO]) -> dict[str, Any]:
    """Copy the Dataset to a file without a name, which goes when this process does."""
    import pyarrow as pa

    copy = os.fdopen(os.memfd_create("batchring-dataset"), "w+b")
    copies.append(copy)
    with pa.ipc.new_stream(copy, dataset.data.schema) as stream:
        for table in dataset.with_format("arrow").iter(ROWS_A_BATCH):
            stream.write_table(table.combine_chunks())
    copy.seek(0)
    # Ranks and later runs know the copy by its content.
    content = hashlib.sha256()
    while piece := copy.read(1 << 20):
        content.update(piece)
    columns = {name: name for name in dataset.column_names}
    path = f"/proc/{os.getpid()}/fd/{copy.fileno()}"
    return {path: {"name": content.hexdigest(), "columns": columns}}

"""Seeded random Arrow files, of any nesting and in any container, give what pyarrow reads back."""

import json
import random

import pyarrow as pa
import pytest
import tables

WORDS = ["", "a", 'q"\\', "two\nlines", "é漢🙂", "\0", "longer than a view holds inline"]
INTEGERS = [pa.int8(), pa.uint8(), pa.int16(), pa.int32(), pa.uint32(), pa.int64(), pa.uint64()]
STRINGS = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


def random_type(rng, depth):
    """An Arrow type, and a function that makes a value of it, or null."""

    def some(make):
        return [make() for _ in range(rng.randrange(4))]

    def or_null(kind, make):
        return kind, lambda: None if rng.random() < 0.2 else make()

    shape = rng.randrange(8 if depth else 4)
    if shape == 0:
        kind = rng.choice(INTEGERS)
        lowest = -(2 ** (kind.bit_width - 1)) if pa.types.is_signed_integer(kind) else 0
        return or_null(kind, lambda: lowest + rng.getrandbits(kind.bit_width))
    if shape == 1:
        return or_null(pa.float64(), lambda: rng.randint(-999, 999) / 8)
    if shape == 2:
        return or_null(pa.bool_(), lambda: rng.random() < 0.5)
    if shape == 3:
        return or_null(rng.choice(STRINGS), lambda: rng.choice(WORDS))
    (kind, make), (other_kind, make_other) = (random_type(rng, depth - 1) for _ in range(2))
    if shape == 4:
        return or_null(rng.choice(LISTS)(kind), lambda: some(make))
    if shape == 5:
        return or_null(pa.list_(kind, 2), lambda: [make(), make()])
    if shape == 6:
        members = pa.struct({"x": kind, "y z": other_kind})
        return or_null(members, lambda: {"x": make(), "y z": make_other()})
    return or_null(
        pa.map_(pa.string(), kind), lambda: dict(some(lambda: (rng.choice(WORDS), make())))
    )


def write_random_file(rng, path):
    """Returns the rows of the column `v`, which lies among others that are not read."""
    kind, make = random_type(rng, depth=3)
    count = rng.randint(1, 20)
    columns = [
        ("v", pa.array([make() for _ in range(count)], kind)),
        ("unread", pa.array(range(count), pa.duration("s"))),
        ("beside", pa.array(rng.choices(WORDS, k=count)).dictionary_encode()),
    ]
    table = pa.table(dict(rng.sample(columns, 3))).slice(rng.randrange(count))
    open_writer = rng.choice([pa.ipc.new_stream, pa.ipc.new_file])
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, "zstd", "lz4"]))
    with open_writer(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=rng.randint(1, 8))
    return table["v"].to_pylist(maps_as_pydicts="strict")


@pytest.mark.parametrize("seed", range(3))
def test_every_value_reaches_a_template_as_pyarrow_reads_it(tmp_path, seed):
    rng = random.Random(seed)
    expected = [
        row for n in range(100) for row in write_random_file(rng, tmp_path / f"{n:02}.arrow")
    ]
    job = {"template": "{{ v | tojson }}", "seq_len": 2048}
    assert list(map(json.loads, tables.texts(tmp_path, **job))) == expected
    shuffled = tables.texts(tmp_path, **job, shuffle=True, seed=seed)
    assert sorted(shuffled) == sorted(json.dumps(row, ensure_ascii=False) for row in expected)

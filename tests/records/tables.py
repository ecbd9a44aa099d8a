"""The same records in every format of rows, each written by a library of its own."""

import csv
import json

import chats
import pyarrow as pa
import pyarrow.parquet as pq
import support

NESTED = ["jsonl", "parquet", "arrow"]
ALL = [*NESTED, "csv"]


def write(folder, kind, records, name="data", rows_a_group=None):
    path = folder / f"{name}.{kind}"
    if kind == "jsonl":
        return chats.write(path, records)
    columns = list({key: None for record in records for key in record})
    if kind == "csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows({key: cell(it) for key, it in row.items()} for row in records)
        return path
    table = pa.table({key: [record.get(key) for record in records] for key in columns})
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=rows_a_group)
    else:
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, max_chunksize=rows_a_group)
    return path


def cell(value):
    return json.dumps(value) if isinstance(value, (list, dict)) else value


def read(data, **settings):
    """The text of each document, in file order unless `settings` shuffle; and the counts."""
    job = {"data": data, "tokenizer": "builtin", "seq_len": 256, "micro_batch_size": 64}
    rows, stats = support.read_rows(job | {"packing": "pad", "shuffle": False}, **settings)
    return [bytes(ids[:-1]).decode() for row in rows for ids in row], stats["read"]


def texts(data, **settings):
    return read(data, **settings)[0]

"""The corpus's text in other records and formats. Each writer fills a folder."""

import csv
import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from common import as_json_lines

SHARDS = 16

Writer = Callable[[list[str], Path], None]


def write_records(records: Iterable[dict[str, Any]], folder: Path) -> None:
    with (folder / "data.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(it, ensure_ascii=False) + "\n" for it in records)


def cut(text: str, characters: int) -> list[str]:
    return [text[at : at + characters] for at in range(0, len(text), characters)]


def examples(texts: list[str], parts: int) -> Iterator[list[str]]:
    """Examples of 2,000 characters, in equal parts. They are cut across documents."""
    return (cut(it, 2000 // parts) for it in cut("\n".join(texts), 2000)[:-1])


def short_texts(texts: list[str], folder: Path) -> None:
    write_records(({"text": it} for text in texts for it in cut(text, 250)), folder)


def with_fields(texts: list[str], folder: Path) -> None:
    write_records(({"id": at, "score": 1, "text": it} for at, it in enumerate(texts)), folder)


def prompts(texts: list[str], folder: Path) -> None:
    write_records(({"prompt": a, "completion": b} for a, b in examples(texts, 2)), folder)


def chats(texts: list[str], folder: Path) -> None:
    roles = ["user", "assistant"] * 2
    turns = (zip(roles, parts, strict=True) for parts in examples(texts, 4))
    messages = ([{"role": role, "content": text} for role, text in it] for it in turns)
    write_records(({"messages": it} for it in messages), folder)


def sharded(extension: str, save: Callable[[list[str], Path], object]) -> Writer:
    def write(texts: list[str], folder: Path) -> None:
        for at in range(SHARDS):
            save(texts[at::SHARDS], folder / f"{at:02}.{extension}")

    return write


def save_csv(texts: list[str], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])


def save_arrow(texts: list[str], path: Path) -> None:
    table = pa.table({"text": texts})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def compressed(extension: str, compress: Callable[[bytes], bytes]) -> Writer:
    return sharded(extension, lambda texts, path: path.write_bytes(compress(as_json_lines(texts))))


FORMATS = {
    "CSV": sharded("csv", save_csv),
    "zstd": compressed("jsonl.zst", zstandard.compress),
    "gzip": compressed("jsonl.gz", lambda data: gzip.compress(data, 6)),
    "Parquet": sharded("parquet", lambda it, path: pq.write_table(pa.table({"text": it}), path)),
    "Arrow": sharded("arrow", save_arrow),
}

"""Other loaders, each giving shuffled, packed batches as int64 torch tensors.

All that tokenize do it with fastokens, the fastest tokenizer that they can be given. Libraries are
imported inside each, so that a run pays in memory only for its own.
"""

import functools
import itertools
import mmap
import random
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
from common import EOS, ROWS, SEQ_LEN
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

FIELDS = ("input_ids", "labels", "position_ids")
IGNORED = -100
DOCUMENTS_A_CALL, SHUFFLE_BUFFER, SHARDS = 512, 10_000, 256

Batches = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Data:
    """The corpus, and the folder that has it in the forms that some loaders need."""

    corpus: Path
    tokenizer_json: str
    folder: Path


@functools.cache
def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


class Texts:
    """The corpus's documents by number."""

    def __init__(self, path: Path) -> None:
        self.path, self.bounds, data = path, [0], mapped(path)
        while self.bounds[-1] < len(data):
            self.bounds.append(data.find(b"\n", self.bounds[-1]) + 1 or len(data))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, at: int) -> Any:
        return orjson.loads(mapped(self.path)[self.bounds[at] : self.bounds[at + 1]])["text"]


@functools.cache
def engine(tokenizer_json: str) -> Any:
    import fastokens

    return fastokens.Tokenizer.from_file(tokenizer_json)


@dataclass(frozen=True)
class Tokenizer:
    """fastokens, called as a transformers tokenizer is. It can be sent to a worker."""

    file: str
    eos_token_id = pad_token_id = EOS
    eos_token = pad_token = "<|endoftext|>"

    def flat(self, texts: Sequence[str]) -> tuple[Any, Any]:
        """All the ids, and where each text's end."""
        ids, offsets = engine(self.file).encode_batch_flat(texts)
        return np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)[1:]

    def __call__(self, texts: Sequence[str], **_: object) -> dict[str, Any]:
        ids, ends = self.flat(texts)
        return {"input_ids": np.split(ids, ends[:-1])}

    def ended(self, texts: Sequence[str]) -> list[Any]:
        """Each text's ids, with EOS."""
        ids, ends = self.flat(texts)
        return np.split(np.insert(ids, ends, EOS), (ends + np.arange(1, ends.size + 1))[:-1])


def expand(tokens: Any) -> Any:
    """Whole batches of concatenated documents, as one tensor of [fields, batches, rows, tokens]."""
    fields = np.empty((3, tokens.size), np.int64)
    ids, labels, positions = fields
    starts = np.union1d(np.arange(0, tokens.size, SEQ_LEN), np.flatnonzero(tokens[:-1] == EOS) + 1)
    ids[:] = labels[:] = tokens
    labels[starts] = IGNORED
    # A running sum of ones, set back to zero at each start.
    positions.fill(1)
    positions[starts] = 1 - np.diff(starts, prepend=-1)
    np.cumsum(positions, out=positions)
    return torch.from_numpy(fields).view(3, -1, ROWS, SEQ_LEN)


def collate(rows: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(FIELDS, expand(np.concatenate(rows))[:, 0], strict=True))


def in_workers(generate: Callable[[int, int], Iterator[Any]], workers: int, **options: Any) -> Any:
    """A DataLoader over `generate(worker, workers)`."""

    class Generated(IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Any]:
            info = get_worker_info()
            return generate(info.id, info.num_workers) if info else generate(0, 1)

    return DataLoader(Generated(), num_workers=workers, **options)


def hand_tuned(data: Data, workers: int) -> Batches:
    """A full shuffle, many documents a call on every core, and whole-array operations."""
    texts, tokenizer = Texts(data.corpus), Tokenizer(data.tokenizer_json)
    order = np.random.default_rng(0).permutation(len(texts)).tolist()

    def blocks(worker: int, workers: int) -> Iterator[Any]:
        pending: Any = np.empty(0, np.int32)
        for first in range(0, len(order), DOCUMENTS_A_CALL)[worker::workers]:
            documents = order[first : first + DOCUMENTS_A_CALL]
            ids, ends = tokenizer.flat([texts[at] for at in documents])
            pending = np.concatenate([pending, np.insert(ids, ends, EOS)])
            if usable := pending.size - pending.size % (ROWS * SEQ_LEN):
                yield expand(pending[:usable])
                pending = pending[usable:]

    for block in in_workers(blocks, workers, batch_size=None) if workers else blocks(0, 1):
        for batch in zip(*block, strict=True):
            yield dict(zip(FIELDS, batch, strict=True))


def data_loader(data: Data, workers: int) -> Batches:
    """The usual IterableDataset: a shuffle buffer, a document at a time, a row at a time."""
    tokenizer = Tokenizer(data.tokenizer_json)

    def shuffled(lines: Iterator[bytes], rng: random.Random) -> Iterator[bytes]:
        buffer = list(itertools.islice(lines, SHUFFLE_BUFFER))
        for line in lines:
            at = rng.randrange(len(buffer))
            yield buffer[at]
            buffer[at] = line
        yield from rng.sample(buffer, len(buffer))

    def rows(worker: int, workers: int) -> Iterator[Any]:
        pending: Any = np.empty(0, np.int32)
        with data.corpus.open("rb") as file:
            mine = itertools.islice(file, worker, None, workers)
            for line in shuffled(mine, random.Random(worker)):
                ids, _ = tokenizer.flat([orjson.loads(line)["text"]])
                pending = np.concatenate([pending, ids, np.array([EOS], np.int32)])
                while pending.size >= SEQ_LEN:
                    yield pending[:SEQ_LEN]
                    pending = pending[SEQ_LEN:]

    batches: Batches = in_workers(
        rows, workers, batch_size=ROWS, drop_last=True, collate_fn=collate
    )
    return batches


def datasets_with_trl(data: Data, workers: int) -> Batches:
    import datasets
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    tokenizer, files = Tokenizer(data.tokenizer_json), sorted(data.folder.glob("shards/*.jsonl"))
    stream = datasets.load_dataset(
        "json",
        data_files=list(map(str, files)),
        split="train",
        streaming=True,
        cache_dir=str(data.folder / "datasets"),
    ).shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
    stream = stream.map(
        lambda records: {"input_ids": tokenizer.ended(records["text"])},
        batched=True,
        remove_columns="text",
    )
    rows, collator = (
        pack_dataset(stream, SEQ_LEN, "bfd_split"),
        DataCollatorForLanguageModeling(EOS),
    )
    batches: Batches = DataLoader(rows, ROWS, num_workers=workers, collate_fn=collator)
    return batches


def zephon(data: Data, workers: int) -> Batches:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    shards, weights = Dataset.from_path("all", str(data.folder / "shards")), MixtureSpec({"all": 1})
    pipeline = Pipeline(StaticMixtureWorkSource([shards], weights, shuffle_within_shard=True))
    pipeline = pipeline.tokenize(
        Tokenizer(data.tokenizer_json),
        field="text",
        special_tokens="eos",
        add_attention_mask=False,
        parallelism=workers or None,
    )
    # It shifts the labels, which takes a token more.
    pipeline = pipeline.pack_flat(SEQ_LEN + 1, algorithm="wrap").batch(ROWS)
    for batch in pipeline.options(mtp_mode=workers > 0, runner=None if workers else "inline"):
        made = batch.to_training(return_labels=True)
        yield {"position_ids": made["positions"]} | {name: made[name] for name in FIELDS[:2]}


def grain(data: Data, workers: int) -> Batches:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    tokenizer = Tokenizer(data.tokenizer_json)

    def stack(batch: Mapping[str, Any]) -> Any:
        ids, positions = batch["ids"], batch["ids_positions"]
        return np.stack([ids, np.where(positions, ids, IGNORED), positions], dtype=np.int64)

    documents = grain.MapDataset.source(Texts(data.corpus)).shuffle(0)
    documents = documents.map(lambda text: {"ids": np.append(tokenizer.flat([text])[0], EOS)})
    stream = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    stream = grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"ids": SEQ_LEN})
    stream = stream.batch(ROWS, drop_remainder=True).map(stack)
    if workers:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, 8))
    return (dict(zip(FIELDS, torch.from_numpy(batch), strict=True)) for batch in stream)


def litdata(data: Data, workers: int) -> Batches:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    folder = str(data.folder / "litdata")
    rows = StreamingDataset(folder, item_loader=TokensLoader(SEQ_LEN), shuffle=True, drop_last=True)
    options = {"batch_size": ROWS, "num_workers": workers, "drop_last": True}
    batches: Batches = StreamingDataLoader(rows, collate_fn=collate, **options)
    return batches


def memmap_slices(data: Data, _: int) -> Batches:
    """Shuffled slices of one flat file. They have no positions, and documents see each other."""
    tokens = np.asarray(np.memmap(data.folder / "tokens.bin", np.uint16, "r"))
    starts = np.random.default_rng(0).permutation((tokens.size - 1) // SEQ_LEN) * SEQ_LEN
    for rows in starts[: starts.size - starts.size % ROWS].reshape(-1, ROWS).tolist():
        block = np.stack([tokens[start : start + SEQ_LEN + 1] for start in rows])
        ids, labels = block[:, :-1].astype(np.int64), block[:, 1:].astype(np.int64)
        yield {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}


def write_forms(data: Data) -> None:
    """Writes the shards and the tokenized files that the loaders above read."""
    from litdata.streaming import Cache, TokensLoader

    texts, tokenizer = Texts(data.corpus), Tokenizer(data.tokenizer_json)
    for name in ("shards", "litdata"):
        (data.folder / name).mkdir()
    chunks = Cache(
        str(data.folder / "litdata"), chunk_size=4096 * SEQ_LEN, item_loader=TokensLoader()
    )
    bounds = np.linspace(0, len(texts), SHARDS + 1, dtype=int).tolist()
    with (data.folder / "tokens.bin").open("wb") as flat:
        for shard, (start, end) in enumerate(itertools.pairwise(bounds)):
            lines = mapped(data.corpus)[texts.bounds[start] : texts.bounds[end]]
            (data.folder / "shards" / f"{shard:03}.jsonl").write_bytes(lines)
            for at, ids in enumerate(
                tokenizer.ended([texts[at] for at in range(start, end)]), start
            ):
                chunks[at] = ids.astype(np.uint16)
                flat.write(ids.astype(np.uint16).data)
    chunks.done()
    chunks.merge()
    index = [sys.executable, "-m", "zephon.build_index", "jsonl", str(data.folder / "shards")]
    subprocess.run(index, check=True, capture_output=True)

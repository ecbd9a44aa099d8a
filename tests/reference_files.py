"""The order of a pass over files in both stream versions, as docs/internals/stream.md specifies it.

It works from the files' bytes, with Python's zlib, zstandard and pyarrow. Text files have one
document a line, and Parquet files a column `text`.
"""

import bisect
import gzip
import io
import itertools
import zlib
from fractions import Fraction

import pyarrow.parquet as pq
import zstandard
from reference import BLOCK_BYTES, BLOCKS, LANES, MASK, ROW_GROUPS, RUNS, Generator, permutation


def by_edges(documents, starts, edges):
    """The documents in lists, of which list k has those that start from edges[k] on."""
    lists = [[] for _ in edges]
    for document, start in zip(documents, starts, strict=False):
        lists[bisect.bisect_right(edges, start) - 1].append(document)
    return lists


def shares(whole, count):
    return [whole * at // count for at in range(count)]


def ceil(whole, part):
    return -(-whole // part)


class Text:
    def __init__(self, path, documents):
        self.data, self.documents, self.kind = path.read_bytes(), documents, path.suffix
        self.size, self.is_shard = len(self.data), self.kind in (".gz", ".zst")
        text = {".gz": gzip.decompress, ".zst": unzstd}.get(self.kind, bytes)(self.data)
        self.starts = list(itertools.accumulate(map(len, text.splitlines(True)), initial=0))
        self.blocks = by_edges(documents, self.starts, range(0, len(text), BLOCK_BYTES))
        self.runs = [(4 * self.size, self.blocks)] if self.is_shard else []

    def slices(self, runs, count, seed):
        """A slice starts with the text that the stored bytes before it do not give."""
        edges = shares(self.size, count)
        given = self.gzip_text_before(edges) if self.kind == ".gz" else self.zstd_text_before(edges)
        return by_edges(self.documents, self.starts, list(given))

    def gzip_text_before(self, edges):
        decoder, done = zlib.decompressobj(31), 0
        for start, end in itertools.pairwise([0, *edges]):
            rest = self.data[start:end]
            while rest:
                done, rest = done + len(decoder.decompress(rest)), decoder.unused_data
                decoder = zlib.decompressobj(31) if decoder.eof else decoder
            yield done

    def zstd_text_before(self, edges):
        decoder = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        blocks, fed = [], 0
        for start, end in zstd_blocks(self.data):
            blocks.append((start, end, len(decoder.decompress(self.data[fed:end]))))
            fed = end
        for edge in edges:
            yield sum(ceil(text * min(max(edge - a, 0), b - a), b - a) for a, b, text in blocks)


def unzstd(data):
    return (
        zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()
    )


def zstd_blocks(data):
    """Each block's start and end in a file without skippable frames."""
    at = 0
    while at < len(data):
        has_checksum = zstandard.get_frame_parameters(data[at : at + 18]).has_checksum
        at, is_last = at + zstandard.frame_header_size(data[at : at + 18]), False
        while not is_last:
            header = int.from_bytes(data[at : at + 3], "little")
            is_last, end = header & 1, at + 3 + (1 if header >> 1 & 3 == 1 else header >> 3)
            yield at, end
            at = end
        at += 4 * has_checksum


class Parquet:
    is_shard = True

    def __init__(self, path, documents):
        self.size, self.groups, self.runs = path.stat().st_size, [], []
        file, documents = pq.ParquetFile(path), iter(documents)
        for number in range(file.num_row_groups):
            texts = file.read_row_group(number)["text"].to_pylist()
            self.groups.append(list(itertools.islice(documents, len(texts))))
            blocks, weight = [], BLOCK_BYTES
            for text, document in zip(texts, self.groups[-1], strict=True):
                if weight >= BLOCK_BYTES:
                    blocks, weight = [*blocks, []], 0
                blocks[-1].append(document)
                weight += 16 + len(text.encode())
            size = file.metadata.row_group(number).column(0).total_uncompressed_size
            self.runs.append((size, blocks))

    def slices(self, runs, count, seed):
        groups = [self.groups[at] for at in runs]
        groups = groups if seed is None else Generator(seed, ROW_GROUPS).shuffled(groups)
        rows = [row for group in groups for row in group]
        return by_edges(rows, itertools.count(), shares(len(rows), count))


def stretches(sizes, count):
    """The indices in at most `count` stretches, each with the one that holds its middle."""
    ends = list(itertools.accumulate(sizes))

    def number(at):
        return (2 * ends[at] - sizes[at]) * count // (2 * ends[-1])

    return [list(own) for _, own in itertools.groupby(range(len(sizes)), number)]


def side_by_side(lanes):
    """The blocks of lanes, given as (pace, lag, blocks), in the order of their turns."""
    turns = [
        ((index + lag) / Fraction(pace), number, block)
        for number, (pace, lag, blocks) in enumerate(lanes)
        for index, block in enumerate(blocks)
    ]
    return [block for *_, block in sorted(turns, key=lambda turn: turn[:2])]


class Files:
    """A source: {path: each of its documents' ids}."""

    def __init__(self, documents):
        kind = {".parquet": Parquet}
        self.files = [kind.get(at.suffix, Text)(at, documents[at]) for at in sorted(documents)]
        self.shards = [file for file in self.files if file.is_shard]
        self.alone = [block for file in self.files if not file.is_shard for block in file.blocks]

    def one_pass(self, stream, epoch, source, turn):
        if not stream.shuffle:
            return [
                block
                for file in self.files
                for blocks in ([it for _, it in file.runs] if file.is_shard else [file.blocks])
                for block in blocks
            ]

        def generator(purpose, epoch=epoch):
            return Generator(stream.seed, purpose, epoch, source, turn)

        alone = [self.alone[at] for at in permutation(len(self.alone), generator(BLOCKS))]
        if stream.version == 1:
            return self.in_groups(alone, min(max(128 // len(stream.sources), 1), 8), generator)
        width = ceil(stream.shuffle_files * stream.weights[source], sum(stream.weights))
        short_epoch = epoch if stream.epoch_tokens and turn == 0 else 0
        lanes = self.lanes(width, short_epoch, lambda it: generator(it, epoch - short_epoch))
        return side_by_side([(len(alone), 0, alone), *lanes])

    def in_groups(self, alone, width, generator):
        runs = [run for file in self.shards for run in file.runs]
        runs = [runs[at] for at in permutation(len(runs), generator(RUNS))]
        count, blocks = max(ceil(len(runs), width), 1), []
        for group in range(count):
            own_alone, own_runs = (
                it[len(it) * group // count : len(it) * (group + 1) // count]
                for it in (alone, runs)
            )
            lanes = [(max(ceil(size, BLOCK_BYTES), 1), 0, it) for size, it in own_runs]
            blocks += side_by_side([(len(own_alone), 0, own_alone), *lanes])
        return blocks

    def strands(self, width):
        """Each as (file, its runs, stored bytes, slices)."""
        total = sum(file.size for file in self.shards)
        slice_bytes = min(max(total // width // 64, 128), 32 * 1024)
        for file in self.shards:
            sizes = [size for size, _ in file.runs]
            for runs in stretches(sizes, ceil(2 * width * file.size // total, 2)):
                size = file.size * sum(sizes[at] for at in runs) // sum(sizes)
                yield file, runs, size, max(ceil(size, slice_bytes), 1)

    def lanes(self, width, short_epoch, generator):
        strands, runs_seed = list(self.strands(width)), generator(ROW_GROUPS).next()
        random = generator(LANES)
        for own in stretches([count for *_, count in strands], width):
            slices, starts = [], []
            for number in random.shuffled(own):
                file, runs, size, count = strands[number]
                seed = runs_seed + number & MASK if size >= 64 * 1024 else None
                starts.append(len(slices))
                slices += file.slices(runs, count, seed)
            first = (short_epoch * 0x9E3779B97F4A7C15 & MASK) * len(slices) >> 64
            start = max(at for at in starts if at <= first)
            first = start if (first - start) * short_epoch < len(slices) // 4 else first
            lag = Fraction(random.below(2**16), 2**16)
            yield len(slices), lag, slices[first:] + slices[:first]

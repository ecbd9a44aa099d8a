"""docs/stream.md and docs/batches.md in slow, plain Python, to hold the daemon to its manual."""

import itertools
from fractions import Fraction

from support import IGNORED, PAD

MASK = 2**64 - 1
BLOCK_BYTES = 256 * 1024
BLOCKS, DOCUMENTS, ROWS, CROPS = 1, 2, 3, 4


def scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


class Generator:
    def __init__(self, seed, *place):
        self.state = seed
        for part in place:
            self.state = self.next() ^ part

    def next(self):
        self.state = self.state + 0x9E3779B97F4A7C15 & MASK
        return scramble(self.state)

    def below(self, bound):
        return self.next() * bound >> 64

    def shuffled(self, items):
        items = list(items)
        for last in range(len(items) - 1, 0, -1):
            other = self.below(last + 1)
            items[last], items[other] = items[other], items[last]
        return items


def permutation(count, generator):
    half = max(4, ((count - 1).bit_length() + 1) // 2)
    keys, low = [generator.next() for _ in range(8)], 2**half - 1

    def walk(value):
        left, right = value >> half, value & low
        for key in keys:
            left, right = right, left ^ scramble(right ^ key) & low
        value = left << half | right
        return value if value < count else walk(value)

    return [walk(index) for index in range(count)]


def blocks_of(path, documents):
    """A file's documents, one for each of its lines, by the block in which the line starts."""
    lines = path.read_bytes().splitlines(keepends=True)
    blocks = [[] for _ in range(0, path.stat().st_size, BLOCK_BYTES)]
    starts = itertools.accumulate(map(len, lines), initial=0)
    for document, start in zip(documents, starts, strict=False):
        blocks[start // BLOCK_BYTES].append(document)
    return blocks


class Stream:
    """`sources` holds each source's blocks. A row is a list of (ids, repeated tokens)."""

    def __init__(self, sources, seq_len, weights=(1,), **settings):
        self.sources, self.weights, self.seq_len = sources, weights, seq_len
        self.packing = settings.get("packing", "best-fit")
        self.overflow = settings.get("overflow", "split")
        self.overlap = settings.get("overlap", 0)
        self.shuffle = settings.get("shuffle", True)
        self.seed = settings.get("seed", 0)
        self.window_tokens = settings.get("shuffle_tokens", 2**24)
        self.epoch_tokens = settings.get("epoch_tokens")

    def kept(self, document):
        if self.packing == "crop" or self.overflow == "truncate":
            return min(len(document), self.seq_len)
        return 0 if self.overflow == "drop" and len(document) > self.seq_len else len(document)

    def source_order(self, epoch, source):
        blocks = self.sources[source]
        for turn in itertools.count() if self.epoch_tokens else [0]:
            order = permutation(len(blocks), Generator(self.seed, BLOCKS, epoch, source, turn))
            for block in order if self.shuffle else range(len(blocks)):
                yield from blocks[block]

    def drawn(self, epoch):
        feeds = [self.source_order(epoch, source) for source in range(len(self.sources))]
        given = [0] * len(feeds)
        while sum(given) < (self.epoch_tokens or MASK):
            due = min(range(len(feeds)), key=lambda at: Fraction(given[at], self.weights[at]))
            if (document := next(feeds[due], None)) is None:
                return
            given[due] += self.kept(document)
            yield document

    def rows(self, epoch):
        waiting, carried = list(self.drawn(epoch))[::-1], 0
        for window in itertools.count():
            if not waiting:
                return
            documents = []
            while waiting and sum(map(len, documents)) < self.window_tokens:
                documents.append(waiting.pop())
            documents = [document for document in documents if self.kept(document)]
            if self.shuffle:
                fixed = 1 if carried else 0
                generator = Generator(self.seed, DOCUMENTS, epoch, window)
                documents[fixed:] = generator.shuffled(documents[fixed:])
            if self.packing == "concat":
                rows, carried = self.concatenate(documents, carried, waiting)
            elif self.packing == "crop":
                rows = self.crop(documents, Generator(self.seed, CROPS, epoch, window))
            else:
                pieces = [piece for document in documents for piece in self.pieces(document)]
                rows = [[it] for it in pieces] if self.packing == "pad" else self.best_fit(pieces)
            generator = Generator(self.seed, ROWS, epoch, window)
            yield from generator.shuffled(rows) if self.shuffle else rows

    def pieces(self, document):
        document, stride = document[: self.kept(document)], self.seq_len - self.overlap
        yield document[: self.seq_len], 0
        for start in range(stride, len(document) - self.overlap, stride):
            yield document[start : start + self.seq_len], self.overlap

    def best_fit(self, pieces):
        rows, room = [], []
        for index in sorted(range(len(pieces)), key=lambda at: -len(pieces[at][0])):
            size = len(pieces[index][0])
            fitting = [row for row in range(len(rows)) if room[row] >= size]
            row = min(fitting, key=room.__getitem__, default=len(rows))
            if not fitting:
                rows.append([])
                room.append(self.seq_len)
            rows[row].append(index)
            room[row] -= size
        return [[pieces[index] for index in row] for row in sorted(map(sorted, rows))]

    def crop(self, documents, generator):
        starts = [generator.below(len(it) - self.kept(it) + 1) for it in documents]
        return [[(it[at : at + self.seq_len], 0)] for it, at in zip(documents, starts, strict=True)]

    def concatenate(self, documents, carried, waiting):
        rows = []

        def room():
            return self.seq_len - sum(len(ids) for ids, _ in rows[-1]) if rows else 0

        for index, document in enumerate(documents):
            done = 0 if index else carried
            while done < self.kept(document):
                if not room():
                    rows.append([])
                repeated = min(self.overlap, done)
                ids = document[done - repeated : self.kept(document)][: room()]
                rows[-1].append((ids, repeated))
                done += len(ids) - repeated
        while (space := room()) and waiting:
            if kept := self.kept(waiting[-1]):
                rows[-1].append((waiting[-1][: min(kept, space)], 0))
            if kept > space:
                return rows, space
            waiting.pop()
        return rows, 0


def fields(rows, width):
    """Every field of a batch, as lists. An empty row is filler."""
    made = {name: [] for name in ("input_ids", "labels", "position_ids", "attention_mask")}
    made |= {"segment_ids": [], "cu_seqlens": [0]}
    for row in rows:
        padding = width - sum(len(ids) for ids, _ in row)
        tokens = []
        for number, (ids, repeated) in enumerate([*row, ([PAD] * padding, None)]):
            for at, id in enumerate(ids):
                trained = repeated is not None and at >= max(1, repeated)
                tokens.append((id, id if trained else IGNORED, at, repeated is not None, number))
            if ids:
                made["cu_seqlens"].append(made["cu_seqlens"][-1] + len(ids))
        for name, values in zip(made, zip(*tokens, strict=True), strict=False):
            made[name].append(list(values))
    made["shift_labels"] = [[*row[1:], IGNORED] for row in made["labels"]]
    made["loss_mask"] = [[label != IGNORED for label in row] for row in made["shift_labels"]]
    return made

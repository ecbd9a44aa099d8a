"""docs/internals/stream.md and docs/batches.md in slow, plain Python, to hold the daemon to."""

import bisect
import itertools
from fractions import Fraction

from support import IGNORED, PAD

MASK = 2**64 - 1
BLOCK_BYTES = 256 * 1024
BLOCKS, DOCUMENTS, ROWS, CROPS, RUNS, LANES, ROW_GROUPS = 1, 2, 3, 4, 5, 7, 8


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


class Document(list):
    """Its ids, with the source and the pass that it was drawn in."""

    def __init__(self, ids, source, turn):
        super().__init__(ids)
        self.source, self.turn = source, turn


class Stream:
    """Each of `sources` is a list of blocks, or the `Files` of reference_files.py.

    A row is a list of (ids, repeated tokens).
    """

    def __init__(self, sources, seq_len, weights=None, **settings):
        self.sources, self.weights, self.seq_len = sources, weights or [1], seq_len
        self.version = settings.get("stream_version", 2)
        self.shuffle_files = settings.get("shuffle_files", 64)
        self.has_sections = weights is not None and self.version > 1
        self.packing = settings.get("packing", "best-fit")
        self.overflow = settings.get("overflow", "split")
        self.overlap = settings.get("overlap", 0)
        self.shuffle = settings.get("shuffle", True)
        self.seed = settings.get("seed", 0)
        self.window_tokens = settings.get("shuffle_tokens", 2**24)
        self.epoch_tokens = settings.get("epoch_tokens")
        self.limits = settings.get("limits")

    def kept(self, document):
        if self.packing == "crop" or self.overflow == "truncate":
            return min(len(document), self.seq_len)
        return 0 if self.overflow == "drop" and len(document) > self.seq_len else len(document)

    def source_order(self, epoch, source):
        blocks = self.sources[source]
        for turn in itertools.count() if self.epoch_tokens or self.limits else [0]:
            if self.limits and turn == self.limits[source].get("max_passes"):
                return
            if isinstance(blocks, list):
                order = permutation(len(blocks), Generator(self.seed, BLOCKS, epoch, source, turn))
                found = [blocks[at] for at in order] if self.shuffle else blocks
            else:
                found = blocks.one_pass(self, epoch, source, turn)
            yield from (Document(ids, source, turn) for block in found for ids in block)

    def drawn(self, epoch):
        feeds = [self.source_order(epoch, source) for source in range(len(self.sources))]
        given, left = [0] * len(feeds), list(range(len(feeds)))
        while left and sum(given) < (self.epoch_tokens or MASK):
            due = min(left, key=lambda at: Fraction(given[at], self.weights[at]))
            has_enough = self.limits and given[due] >= self.limits[due].get("max_tokens", MASK)
            if has_enough or (document := next(feeds[due], None)) is None:
                left.remove(due)
                continue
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
            starts = self.cut_sections(documents) if self.has_sections else []
            for index, document in enumerate(documents):
                document.section = bisect.bisect_right(starts, index)
            if self.packing == "concat":
                rows, carried = self.concatenate(documents, carried, waiting)
            elif self.packing == "crop":
                rows = self.crop(documents, Generator(self.seed, CROPS, epoch, window))
            else:
                rows = []
                for section, own in itertools.groupby(documents, lambda it: it.section):
                    pieces = [piece for document in own for piece in self.pieces(document)]
                    packed = (
                        [[it] for it in pieces] if self.packing == "pad" else self.best_fit(pieces)
                    )
                    rows += [(section, row) for row in packed]
            rows = (
                Generator(self.seed, ROWS, epoch, window).shuffled(rows) if self.shuffle else rows
            )
            yield from (row for _, row in sorted(rows, key=lambda it: it[0]))

    def cut_sections(self, documents):
        """Sorts each source's documents by pass, and returns those that start a later section."""
        tokens, needs = sum(map(self.kept, documents)), {}
        for source in range(len(self.sources)):
            places = [at for at, it in enumerate(documents) if it.source == source]
            own = sorted((documents[at] for at in places), key=lambda it: it.turn)
            for at, document in zip(places, own, strict=True):
                documents[at] = document
            pairs = itertools.pairwise(places)
            begins = [at for before, at in pairs if documents[at].turn != documents[before].turn]
            needs |= {at: max(8 * self.seq_len, tokens // 16 // len(begins)) for at in begins}
        starts, held, needed = [], 0, MASK
        for at, document in enumerate(documents):
            needed = min(needed, needs.get(at, MASK))
            if held >= needed:
                starts.append(at)
                held, needed = 0, MASK
            held += self.kept(document)
        return starts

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
        crops = zip(documents, starts, strict=True)
        return [(it.section, [(it[at : at + self.seq_len], 0)]) for it, at in crops]

    def concatenate(self, documents, carried, waiting):
        rows, sections = [], []

        def room():
            return self.seq_len - sum(len(ids) for ids, _ in rows[-1]) if rows else 0

        for index, document in enumerate(documents):
            done = 0 if index else carried
            while done < self.kept(document):
                if not room():
                    rows.append([])
                    sections.append(document.section)
                repeated = min(self.overlap, done)
                ids = document[done - repeated : self.kept(document)][: room()]
                rows[-1].append((ids, repeated))
                done += len(ids) - repeated
        while (space := room()) and waiting:
            if kept := self.kept(waiting[-1]):
                rows[-1].append((waiting[-1][: min(kept, space)], 0))
            if kept > space:
                return list(zip(sections, rows, strict=True)), space
            waiting.pop()
        return list(zip(sections, rows, strict=True)), 0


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

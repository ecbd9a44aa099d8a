"""Sources in which no token occurs twice, and runs that go on from one plan to the next."""

import contextlib
import functools
import itertools
import json
from collections import Counter

import numpy as np
import saving
import support
from stream import ids

IDS_A_DOCUMENT, IDS_A_SOURCE = 100, 1_000_000
JOB = {"seq_len": 16, "shuffle_tokens": 600, "repeat": True, "tail": "pad", "workers": 1}
STEP_ROWS = 6
FIELDS = ["input_ids", "labels", "attention_mask", "loss_mask"]


def records(documents, filler=0):
    return "".join(
        json.dumps({"input_ids": it, "filler": "-" * filler}) + "\n" for it in documents
    ).encode()


def write_megatron(path, documents):
    saving.write_megatron(path, documents, "<i4")


def encoded(suffix, encode):
    return lambda path, documents: saving.save(path.with_suffix(suffix), encode(documents))


WRITERS = {
    # The filler spreads the documents over several blocks.
    "plain": encoded(".jsonl", lambda it: records(it, filler=2000)),
    "gzip": encoded(".jsonl.gz", lambda it: saving.gz(records(it))),
    "zstd": encoded(".jsonl.zst", lambda it: saving.zst(records(it))),
    "parquet": encoded(".parquet", lambda it: saving.parquet({"input_ids": it}, row_group_size=40)),
    "megatron": write_megatron,
}


class Source:
    """A folder of files. A token's id tells its source, its document and its offset there."""

    def __init__(self, folder, number, kind="plain", documents=900, files=3, longest=50):
        self.path, self.name, self.number = folder, folder.name, number
        lengths = support.random_lengths(number, documents, longest)
        firsts = itertools.count(1 + number * IDS_A_SOURCE, IDS_A_DOCUMENT)
        self.documents = [list(range(at, at + n)) for at, n in zip(firsts, lengths, strict=False)]
        self.tokens = Counter(itertools.chain(*self.documents))
        for file in range(files):
            WRITERS[kind](folder / f"part-{file}", self.documents[file::files])
        self.is_stored = kind == "megatron"
        # Document i is in file i % len(files).
        self.files = sorted(it for it in folder.iterdir() if it.suffix != ".idx")

    @functools.cached_property
    def ids(self):
        if not self.is_stored:
            return list(map(ids.of_tokens, self.documents))
        places = (divmod(at, len(self.files)) for at in range(len(self.documents)))
        return [ids.of_stored(self.files[file], number) for number, file in places]

    def tokens_without(self, documents):
        return Counter(
            itertools.chain(*(it for at, it in enumerate(self.documents) if at not in documents))
        )

    def entry(self, weight):
        return {"path": str(self.path), "weight": weight}

    def among(self, tokens):
        return Counter(token for token in tokens if token // IDS_A_SOURCE == self.number)


def tokens_of(batch):
    """A masked token counts as what it was."""
    labels = batch.get("labels", batch["input_ids"])
    tokens = np.where(labels < 0, batch["input_ids"], labels)
    return tokens[batch["attention_mask"] == 1].tolist()


def open_rank(job, world_size=1, rank=0):
    sizes = {"micro_batch_size": 1, "global_batch_size": STEP_ROWS}
    reader = {"rank": rank, "world_size": world_size, "timeout_s": 120}
    return support.new_loader(**JOB | sizes | reader | job, fields=FIELDS)


def take(loader, steps=None, ramp=None, world_size=1):
    """The tokens of that many steps, or of the rest of the epoch. The steps must follow `ramp`."""
    tokens = []
    for batch in loader if steps != 0 else []:
        tokens += tokens_of(batch)
        if batch.ends_step and isinstance(ramp, list):
            sizes = [rows for start, rows in ramp if start <= batch.step]
            assert (batch.micro_step + 1) * world_size == sizes[-1]
        if batch.ends_step and steps is not None and (steps := steps - 1) == 0:
            break
    return tokens


def run(job, state=None, steps=None, world_size=1, replan=True):
    """The tokens that all ranks get, and the state that they all end with."""
    tokens, states = [], []
    with contextlib.ExitStack() as stack:
        for rank in range(world_size):
            loader = stack.enter_context(open_rank(job, world_size, rank))
            if state:
                loader.load_state_dict(state, replan=replan)
            tokens += take(loader, steps, job.get("global_batch_size"), world_size)
            states.append(json.loads(json.dumps(loader.state_dict())))
    assert all(state == states[0] for state in states)
    return tokens, states[0]


def rest_of(source, state, **settings):
    """What a source still has to give in its pass, found by a replan that keeps no other."""
    return run({"data": str(source.path), "repeat": False, **settings}, state)[0]

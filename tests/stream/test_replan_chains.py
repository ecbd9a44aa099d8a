"""Random chains of replans, resumes and world sizes lose no token, and repeat none."""

import random

import pytest
from stream import ids, plans

KINDS = list(plans.WRITERS)
BY_NUMBER = f"0.5 + input_ids[0] // {plans.IDS_A_DOCUMENT} % 5 / 8"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """No chain uses up one of these."""
    folder = tmp_path_factory.mktemp("sources")
    return [plans.Source(folder / kind, number, kind) for number, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """One window may hold several passes of it, each in the order of its file."""
    return plans.Source(tmp_path_factory.mktemp("tiny"), len(KINDS), documents=7, files=1)


def random_weight(rng):
    schedule = [[0, rng.choice([0, 1, 5])], [rng.randint(1, 3000), rng.choice([0, 0.5, 2])]]
    return rng.choice([0, 0.3, 1, 4, schedule])


def random_plan(rng, large, tiny):
    first, *others = rng.sample(large, rng.randint(1, len(large)))
    others += [tiny] * (rng.random() < 0.6)
    data = [first.entry(rng.choice([0.2, 1, 3])), *(it.entry(random_weight(rng)) for it in others)]
    rng.shuffle(data)
    return {
        "data": str(first.path) if rng.random() < 0.2 else data,
        "seq_len": rng.choice([4, 7, 16, 33, 64]),
        "packing": rng.choice(["best-fit", "best-fit", "concat", "pad"]),
        "shuffle_tokens": rng.choice([64, 600, 2500]),
    }


def with_limits_and_ramp(rng, job, tiny):
    """Some limits lie behind a source, and some just ahead. Now and then the stream ends."""

    def limits(path):
        if path == str(tiny.path):
            return {"max_passes": rng.choice([None, 1, 2, 4, 9])}
        return {"max_tokens": rng.choice([None, None, rng.randint(1, 400), rng.randint(1, 3000)])}

    starts = [0, *sorted(rng.sample(range(1, 25), rng.randint(0, 4)))]
    job = job | {"global_batch_size": [[step, rng.choice([6, 12])] for step in starts]}
    if rng.random() < 0.3:
        return job
    if isinstance(job["data"], str):
        return job | limits(job["data"])
    return job | {"data": [entry | limits(entry["path"]) for entry in job["data"]]}


def with_exclude_and_keep(rng, job, large):
    """The job, and the numbers of the documents that it leaves out of each large source.

    Every plan spares a part of each source, which must therefore come whole.
    """
    is_mixture, shared, left_out = not isinstance(job["data"], str), [], {}
    entries = [dict(it) for it in job["data"]] if is_mixture else [{"path": job["data"]}]
    for entry, source in ((e, it) for e in entries for it in large if str(it.path) == e["path"]):
        numbers = range(len(source.documents))
        gone = set(rng.sample(numbers[::4], rng.choice([0, 0, 20, 200])))
        own = rng.choice([shared, entry.setdefault("exclude", [])])
        own += [source.ids[at] for at in gone]
        if rng.random() < 0.25:
            own.append(str(source.files[1]))
            gone |= set(numbers[1 :: len(source.files)])
        entry["keep"] = rng.choice([1, 1, 0.6, 0.9, *[BY_NUMBER] * 2 * (not source.is_stored)])
        entry["loss_weight"] = [None, 0.5, None if source.is_stored else BY_NUMBER][len(own) % 3]
        for at in numbers:
            chance = 0.5 + at % 5 / 8 if entry["keep"] == BY_NUMBER else entry["keep"]
            gone |= set() if ids.is_kept(source.ids[at], chance, job["seed"]) else {at}
        left_out[source] = gone
    job = job | {"loss_per": ["token", "document"][job["seq_len"] % 2]}
    return job | {"data": entries if is_mixture else entries[0], "exclude": shared}, left_out


def check_limits(job, sources, before, tokens):
    """No source begins a document past its limit."""
    entries = [job | job["data"]] if isinstance(job["data"], dict) else job["data"]
    for entry in entries:
        [source] = [it for it in sources if str(it.path) == entry["path"]]
        had, new = source.among(before), source.among(tokens)
        if most := entry.get("max_passes"):
            assert all(had[token] + count <= most for token, count in new.items())
        if (most := entry.get("max_tokens")) and new:
            assert had.total() + new.total() < most + max(map(len, source.documents))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(12))
def test_every_token_comes_once_in_its_pass(large, tiny, seed):
    rng = random.Random(seed)
    fixed = {"seed": seed, "shuffle": seed % 6 != 5, "stream_version": 1 if seed % 4 == 3 else 2}

    def new_plan():
        job = with_limits_and_ramp(rng, random_plan(rng, large, tiny), tiny) | fixed
        return with_exclude_and_keep(rng, job, large)

    delivered, state, ever_left_out = [], None, {source: set() for source in large}
    for _ in range(9):
        if is_replan := not state or rng.random() < 0.7:
            job, left_out = new_plan()
        steps, world_size = rng.choice([0, 1, 1, 2, 3, 8]), rng.choice([1, 2, 3])
        tokens, state = plans.run(job, state, steps, world_size, is_replan)
        check_limits(job, [*large, tiny], delivered, tokens)
        for source, gone in left_out.items():
            assert source.among(tokens) <= source.tokens_without(gone)
            ever_left_out[source] |= gone
        delivered += tokens

    for source in large:
        found = source.among(delivered + plans.rest_of(source, state, **fixed))
        assert source.tokens_without(ever_left_out[source]) <= found <= source.tokens

    # An epoch's end delivers all that was drawn, so the source has given a prefix of its passes.
    last = {"data": [tiny.entry(1)], "repeat": False, "epoch_tokens": len(delivered) + 8000}
    counts = tiny.among(delivered + plans.run(last | fixed, state)[0])
    by_document = [{counts[token] for token in document} for document in tiny.documents]
    assert all(len(it) == 1 for it in by_document)
    passes = [it.pop() for it in by_document]
    assert passes == sorted(passes, reverse=True) and passes[0] - passes[-1] <= 1

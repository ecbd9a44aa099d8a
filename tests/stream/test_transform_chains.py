"""Random chains of replans, resumes and world sizes, over documents that each pass transforms."""

import random
from collections import Counter

import pytest
import saving
import support
from stream import characters, plans

TOKENS_A_SOURCE = 6000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The tokenizer, and the tokens of each source by its path. No chain uses one up."""
    folder, sources = tmp_path_factory.mktemp("sources"), {}
    tokenizer = characters.write_tokenizer(folder / "tokenizer")
    for number, name in enumerate(["plain.jsonl", "packed.jsonl.gz", "prepared"]):
        raw, first = folder / f"raw-{number}.jsonl", characters.FIRST + number * TOKENS_A_SOURCE
        documents = characters.write_texts(raw, support.random_lengths(number, 100, 100), first)
        sources[str(folder / name)] = Counter(id for document in documents for id in document)
        if name == "prepared":
            support.cli("prepare", raw, f"--tokenizer={tokenizer}", f"--out={folder / name}")
        else:
            encode = saving.gz if name.endswith(".gz") else bytes
            (folder / name).write_bytes(encode(raw.read_bytes()))
    return str(tokenizer), sources


def with_fim(rng, job):
    """Now and then no source has it, and the packing may then be one that it cannot go with."""
    if rng.random() < 0.25:
        return job | {"packing": "concat"}
    entries = [entry | {"fim_rate": rng.choice([0, 0.5, 1])} for entry in job["data"]]
    markers = rng.choice([None, [characters.SUF, characters.MID, characters.MASK]])
    return job | {"data": entries, "fim_spm_rate": rng.random(), "fim_tokens": markers}


def with_masks(rng, job):
    return job | {"mask_rate": rng.choice([None, 0.5, 1])}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("transformed", "fixed"), [(with_fim, {}), (with_masks, {"objective": "masked"})]
)
def test_every_token_comes_once_in_its_pass(data, transformed, fixed, seed):
    (tokenizer, sources), rng = data, random.Random(seed)
    fixed = fixed | {"tokenizer": tokenizer, "seed": seed}

    def new_plan():
        paths = rng.sample(list(sources), rng.randint(1, len(sources)))
        job = {
            "data": [{"path": path, "weight": rng.choice([0.3, 1, 2])} for path in paths],
            "seq_len": rng.choice([17, 24, 41]),
            "packing": rng.choice(["best-fit", "best-fit", "pad"]),
            "shuffle_tokens": rng.choice([64, 600, 1000]),
        }
        return transformed(rng, job) | fixed

    delivered, state = [], None
    for _ in range(6):
        if is_replan := not state or rng.random() < 0.7:
            job = new_plan()
        steps, world_size = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3])
        tokens, after = plans.run(job, state, steps, world_size, is_replan)
        if not is_replan:
            assert sorted(plans.run(job, state, steps, replan=False)[0]) == sorted(tokens)
        delivered, state = delivered + tokens, after

    for path, expected in sources.items():
        rest, _ = plans.run({"data": path, "repeat": False} | fixed, state)
        assert Counter(id for id in delivered + rest if id in expected) == expected

"""Every format shuffles, resumes and mixes, with the same bytes for any number of workers."""

import itertools
import json
import random
from collections import Counter
from fractions import Fraction

import pytest
import reference
import saving
import support
from saving import array, gz, jsonl, parquet, save, zst
from support import IGNORED, builtin_ids, digest, open_loader

import batchring

WRITERS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda texts: gz(jsonl(texts)),
    "jsonl.zst": lambda texts: zst(jsonl(texts)),
    "json": lambda texts: array(texts, indent=1),
    "parquet": lambda texts: parquet({"text": texts}, row_group_size=1700),
    "utf16.jsonl": lambda texts: jsonl(texts).decode().encode("utf-16"),
    "ids": lambda texts: saving.id_lines(builtin_ids(texts)),
    "txt": lambda texts: "\n\n".join(texts).encode(),
}
# Files of several blocks among small ones, and more of them than are read at a time.
SIZES = [3000, 0, 1, 1500, 40, 40, 5, 5, 5, 2000, 7]


def write(folder, kinds):
    """Returns a job over files of those kinds in turn, and its documents in file order."""
    documents = []
    for number, (size, kind) in enumerate(zip(SIZES, itertools.cycle(kinds))):
        texts = saving.prose(number, size)
        documents += builtin_ids(texts)
        if kind == "bin":
            saving.write_megatron(folder / f"{number:02}", builtin_ids(texts))
        elif texts or kind != "parquet":
            save(folder / f"{number:02}.{kind}", WRITERS[kind](texts))
    # A folder that has token files beside records is refused.
    data = sorted(folder.iterdir()) if len(kinds) > 1 else folder
    job = {"data": data, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    job |= {"shuffle_tokens": 100_000, "format": "paragraphs" if kinds == ["txt"] else "auto"}
    return job, documents


EVERY_KIND = [
    "jsonl.gz",
    "json",
    "jsonl.zst",
    "jsonl",
    "ids",
    "bin",
    "utf16.jsonl",
    "bin",
    "parquet",
]


@pytest.fixture(scope="module", params=[*list(WRITERS)[1:], "bin", "all"])
def corpus(request, tmp_path_factory):
    kinds = EVERY_KIND if request.param == "all" else [request.param]
    return write(tmp_path_factory.mktemp("corpus"), kinds)


def test_unshuffled_it_is_in_file_order(corpus):
    job, documents = corpus
    assert support.read_segments(job, shuffle=False, packing="pad") == documents


def test_each_epoch_has_every_document_once_in_an_order_of_its_own(corpus):
    job, documents = corpus
    with open_loader(job) as loader:
        first, second = (
            [ids for batch in loader for row in support.rows_of(batch) for ids in row]
            for _ in range(2)
        )
    assert sorted(first) == sorted(second) == sorted(documents)
    assert first[:1000] != second[:1000]


@pytest.mark.parametrize("settings", [{}, {"packing": "concat", "shuffle": False}], ids=str)
def test_any_step_resumes_under_any_number_of_workers(corpus, settings):
    job = corpus[0] | settings
    with open_loader(job, workers=1) as loader:
        steps = [(digest(batch), loader.state_dict()) for batch in loader]
    digests, states = zip(*steps, strict=True)
    with open_loader(job, workers=5) as loader:
        assert [(digest(batch), loader.state_dict()) for batch in loader] == steps
        for step in reversed(range(0, len(states) - 1, 4)):
            loader.load_state_dict(json.loads(json.dumps(states[step])))
            assert [*map(digest, itertools.islice(loader, 6))] == [*digests[step + 1 : step + 7]]


def test_the_order_of_version_1_is_the_one_in_the_manual(tmp_path):
    """Every record starts a block of its own, so a window of one document shows the order."""
    seed, block = 7, reference.BLOCK_BYTES
    numbers, runs, alone = itertools.count(), [], []
    for name, count in enumerate([2, 3, 2, 5, 2, 2, 4, 2, 3, 2]):
        runs.append([next(numbers) for _ in range(count)])
        records = [f'{{"input_ids": [{n}]}}'.ljust(block - 1) for n in runs[-1]]
        save(tmp_path / f"a{name}.json", f"[{','.join(records)}]".encode())
    alone += [[next(numbers)] for _ in range(5)]
    save(tmp_path / "b.ids", "".join(f"{n}\n".rjust(block) for (n,) in alone).encode())
    stored = [next(numbers) for _ in range(1030)]
    saving.write_megatron(tmp_path / "c", [[n] for n in stored])

    def permuted(items, purpose):
        generator = reference.Generator(seed, purpose, 0, 0, 0)
        return [items[at] for at in reference.permutation(len(items), generator)]

    stored = permuted(stored, 6)
    alone, runs = permuted([*alone, stored[:1024], stored[1024:]], 1), permuted(runs, 5)
    expected = []
    for blocks, group in (alone[:3], runs[:5]), (alone[3:], runs[5:]):
        lanes = [(len(blocks), blocks), *((len(run) + 1, [[n] for n in run]) for run in group)]
        due = [
            (Fraction(index, pace), lane, documents)
            for lane, (pace, blocks) in enumerate(lanes)
            for index, documents in enumerate(blocks)
        ]
        expected += [[n] for _, _, documents in sorted(due) for n in documents]
    files = sorted(tmp_path.iterdir())
    job = {"data": files, "seq_len": 1, "micro_batch_size": 64, "shuffle_tokens": 1}
    assert support.read_segments(job, seed=seed, stream_version=1) == expected


def file_of(ids):
    return int(bytes(ids[:-1]).split(b".")[0])


def test_files_that_cannot_seek_are_interleaved_at_the_pace_of_their_sizes(tmp_path):
    for number, size in enumerate([5000, 10_000, 10_000]):
        save(tmp_path / f"{number}.jsonl.gz", gz(jsonl(saving.prose(number, size))))
    job = {"data": tmp_path, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    order = [*map(file_of, support.read_segments(job, shuffle_tokens=50_000))]
    for part in order[:8000], order[-8000:]:
        assert set(part) == {0, 1, 2}


def test_megatron_documents_are_shuffled_over_all_files_and_not_by_the_block(tmp_path):
    for file in range(2):
        saving.write_megatron(tmp_path / str(file), [[file * 10_000 + n] for n in range(10_000)])
    job = {"data": tmp_path, "seq_len": 1, "micro_batch_size": 200, "shuffle_tokens": 1}
    with open_loader(job) as loader:
        first = next(iter(loader))["input_ids"].ravel()
    assert len(set((first // 1000).tolist())) == 20


def test_a_mixture_of_formats_keeps_its_shares_over_many_passes_and_resumes(tmp_path):
    weights = {"jsonl.gz": 5, "parquet": 3, "json": 0.05, "bin": 2}
    for number, kind in enumerate(weights):
        texts = saving.prose(number, 1500)
        if kind == "bin":
            saving.write_megatron(tmp_path / "a", builtin_ids(texts))
        else:
            save(tmp_path / f"a.{kind}", WRITERS[kind](texts))
    data = [{"path": tmp_path / f"a.{kind}", "weight": weight} for kind, weight in weights.items()]
    job = {"data": data, "tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 64}
    job |= {"epoch_tokens": 2_000_000, "shuffle_tokens": 70_000}
    tokens, digests, states = Counter(), [], []
    with open_loader(job, workers=1) as loader:
        for batch in loader:
            for ids in itertools.chain.from_iterable(support.rows_of(batch)):
                tokens[file_of(ids)] += len(ids)
            digests.append(digest(batch))
            states.append(loader.state_dict())
    for number, weight in enumerate(weights.values()):
        assert tokens[number] == pytest.approx(2e6 * weight / sum(weights.values()), abs=900)
    with open_loader(job, workers=4) as loader:
        for step in 50, 9, 33:
            loader.load_state_dict(states[step])
            assert [*map(digest, itertools.islice(loader, 9))] == digests[step + 1 : step + 10]


@pytest.mark.parametrize("version", [1, 2])
def test_a_place_past_an_archives_end_is_refused(tmp_path, version):
    job, _ = write(tmp_path, ["jsonl.gz"])
    with open_loader(job, stream_version=version) as loader:
        state = support.in_format_1(loader.state_dict())
        for place in 18 * 50 + 1 if version == 1 else 10**6, 2**61:
            with pytest.raises(batchring.StateError, match="not in this data"):
                loader.load_state_dict(state | {"sources": [0, place, 1, 5]})
                next(iter(loader))


def test_the_format_is_part_of_the_fingerprint(tmp_path):
    job = {"data": save(tmp_path / "a.txt", b"a\n\nb"), "tokenizer": "builtin", "seq_len": 8}
    found = []
    for name in "auto", "text", "lines":
        with open_loader(job, micro_batch_size=1, format=name) as loader:
            found.append(loader.fingerprint)
    assert found[0] == found[1] != found[2]


def labelled(seed):
    """Records whose ids are all distinct, padded on either side; and the ids that have loss."""
    rng, words, records, trained = random.Random(seed), itertools.count(1), [], set()
    for _ in range(60):
        ids = [next(words) for _ in range(rng.randint(1, 30))]
        labels = [rng.choice([word, word, IGNORED]) for word in ids]
        trained |= set(labels) - {IGNORED}
        left, right = [0] * rng.randrange(3), [0] * rng.randrange(3)
        columns = {"input_ids": ids, "labels": labels, "attention_mask": [1] * len(ids)}
        records.append({key: left + values + right for key, values in columns.items()})
    return records, trained


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("settings", [{}, {"packing": "concat", "overlap": 3}], ids=str)
def test_labels_decide_the_loss_and_masked_padding_is_left_out(tmp_path, name, settings):
    records, trained = labelled(0)
    columns = {key: [record[key] for record in records] for key in records[0]}
    data = parquet(columns) if name == "a.parquet" else "\n".join(map(json.dumps, records)).encode()
    job = {"data": save(tmp_path / name, data), "seq_len": 16, "micro_batch_size": 2} | settings
    job |= {"overflow": "split"}
    seen, targets, step_targets = [], Counter(), {}
    for rank in range(2):
        with open_loader(job, rank=rank, world_size=2) as loader:
            for batch in loader:
                ids, labels = batch["input_ids"], batch["labels"]
                assert (ids[batch["attention_mask"] == 1] > 0).all()
                assert (batch["shift_labels"][:, :-1] == labels[:, 1:]).all()
                assert batch["loss_mask"].sum() == (labels != IGNORED).sum() == batch.num_targets
                seen += labels[labels != IGNORED].tolist()
                if "overlap" not in settings:
                    trained -= set(ids[batch["position_ids"] == 0].tolist())
                targets[batch.step] += batch.num_targets
                step_targets[batch.step] = batch.step_targets
    starts = {next(filter(None, record["input_ids"])) for record in records}
    assert sorted(seen) == sorted(trained - starts)
    assert targets == step_targets

"""objective="masked", against docs/internals/stream.md and against transformers' own collator."""

import functools
import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
import reference
import support
from stream import characters, ids
from stream.characters import CLS, MASK, SEP, SPECIALS, VOCAB_SIZE
from support import IGNORED

import batchring


@pytest.fixture
def make_job(character_job):
    return functools.partial(character_job, objective="masked")


def expected_pieces(text, found_id, seq_len, rate=0.15, seed=0, epoch=0):
    """Each piece's ids and labels."""
    for start in range(0, len(text), seq_len - 2):
        place = epoch, 0, found_id, start and start + 1
        choices, fates = (reference.Generator(seed, purpose, *place) for purpose in (13, 14))
        numbers = iter(choices.next, None)
        draws = (number >> shift & 0xFFFF for number in numbers for shift in (0, 16, 32, 48))
        tokens, labels = [], []
        for id, draw in zip(text[start : start + seq_len - 2], draws, strict=False):
            is_chosen = draw < math.ceil(rate * 2**16) and id >= len(SPECIALS)
            tenth = fates.below(10) if is_chosen else 9
            tokens.append(MASK if tenth < 8 else fates.below(VOCAB_SIZE) if tenth == 8 else id)
            labels.append(id if is_chosen else IGNORED)
        yield [CLS, *tokens, SEP], [IGNORED, *labels, IGNORED]


def pieces_of(batches):
    for batch in batches:
        tokens, labels, mask = (
            batch[it].ravel() for it in ("input_ids", "labels", "attention_mask")
        )
        for start, end in itertools.pairwise(batch["cu_seqlens"].tolist()):
            if mask[start]:
                yield tokens[start:end].tolist(), labels[start:end].tolist()
            else:
                assert (labels[start:end] == IGNORED).all()


def read_pieces(job, **settings):
    with support.open_loader(job, **settings) as loader:
        return list(pieces_of(loader))


def restored(piece):
    return [id if label == IGNORED else label for id, label in zip(*piece, strict=True)]


@pytest.mark.parametrize(("seq_len", "rate"), [(3, 1), (32, 0.15), (200, 0.3)])
def test_every_piece_is_framed_and_masked_anew_in_each_epoch(make_job, seq_len, rate):
    lengths = [1, 30, 31, 64, 198, 199, *support.random_lengths(0, 12, 300)]
    job, documents = make_job(lengths, seq_len=seq_len, mask_rate=rate, seed=7)
    with support.open_loader(job, global_batch_size=8) as loader:
        for epoch in range(2):
            batches, expected = list(loader), []
            for text in documents:
                found_id = ids.of_text(characters.text_of(text))
                expected += expected_pieces(text, found_id, seq_len, rate, 7, epoch)
            assert sorted(pieces_of(batches)) == sorted(expected)
            for batch in batches:
                assert (batch["shift_labels"] == batch["labels"]).all()
                assert (batch["loss_mask"] == (batch["labels"] != IGNORED)).all()
                assert batch.num_targets == batch["loss_mask"].sum()
                in_step = (it.num_targets for it in batches if it.step == batch.step)
                assert batch.step_targets == sum(in_step)
        read = loader.stats()["read"]
    assert read["added_tokens"] == 4 * (len(expected) - len(documents))
    assert read["tokens"] + read["added_tokens"] == read["delivered_tokens"]


@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"],
)
def test_the_ids_and_the_rates_are_those_of_transformers(tmp_path, name):
    import transformers

    folder = support.hub_folder(name)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    passages = (support.ROOT / "src/cli/demo_corpus.txt").read_text().splitlines()
    odd = f"🦀 a {theirs.mask_token} b {theirs.unk_token} {theirs.sep_token} c"
    texts = [f"{number} {odd} {text}" for number, text in enumerate(passages * 12)]
    job = {"data": support.write_jsonl(tmp_path / "data.jsonl", texts), "tokenizer": folder}
    job |= {"objective": "masked", "seq_len": 512, "micro_batch_size": 64}
    pieces = read_pieces(job, packing="pad", shuffle=False, split_special_tokens=False)
    encoded = theirs(texts)["input_ids"]
    assert list(map(restored, pieces)) == encoded

    def shares(tokens, labels):
        is_chosen = labels != IGNORED
        assert not np.isin(labels, theirs.all_special_ids).any()
        tokens, labels = tokens[is_chosen], labels[is_chosen]
        fates = tokens == theirs.mask_token_id, tokens == labels
        return [is_chosen.mean(), *(it.mean() for it in fates)]

    collator = transformers.DataCollatorForLanguageModeling(theirs, seed=0, return_tensors="np")
    collated = collator([list(itertools.chain(*encoded))])
    ours = (np.concatenate(it) for it in zip(*pieces, strict=True))
    assert shares(*ours) == pytest.approx(
        shares(collated["input_ids"], collated["labels"]), abs=0.03
    )


def test_truncating_keeps_the_frame_and_counts_what_is_lost(make_job):
    job, [long, short] = make_job([50, 30], overflow="truncate", packing="pad", shuffle=False)
    with support.open_loader(job) as loader:
        assert list(map(restored, pieces_of(loader))) == [
            [CLS, *it, SEP] for it in (long[:30], short)
        ]
        read = loader.stats()["read"]
    assert (read["truncated_documents"], read["truncated_tokens"]) == (1, 21)
    assert read["tokens"] + read["added_tokens"] == read["delivered_tokens"] + 21


def test_token_ids_get_the_frame_that_they_lack(tmp_path, make_job):
    job, _ = make_job([1], seq_len=5, packing="pad", shuffle=False)
    records = [[CLS, 300, SEP], [301], [CLS, 302], [303, 304, 305, 306], [CLS, SEP]]
    support.write_jsonl(job["data"], records, key="input_ids")
    texts = [[300], [301], [302], [303, 304, 305], [306], []]
    assert list(map(restored, read_pieces(job))) == [[CLS, *it, SEP] for it in texts]

    support.write_jsonl(job["data"], [[VOCAB_SIZE] * 99], key="input_ids")
    with pytest.raises(batchring.DataError, match=f"line 1.*{VOCAB_SIZE}"):
        read_pieces(job)
    job["data"].write_text('{"input_ids": [300, 301, 302], "labels": [-100, -100, 302]}\n')
    with pytest.raises(batchring.SettingsError, match=r"line 1.*loss mask"):
        read_pieces(job)
    job["data"].write_text('{"prompt": "ab", "completion": "cd"}\n')
    with pytest.raises(batchring.SettingsError, match="example"):
        read_pieces(job)


def test_ranks_and_context_parallel_shares_have_the_same_labels(make_job):
    job, _ = make_job(support.random_lengths(1, 30, 60), micro_batch_size=2, global_batch_size=4)
    ranks = [piece for rank in (0, 1) for piece in read_pieces(job, rank=rank, world_size=2)]
    assert sorted(ranks) == sorted(read_pieces(job))

    whole = next(support.open_loader(job))["labels"].reshape(2, 4, 8)
    share = next(batchring.Loader(**job, cp_rank=1, cp_size=2))
    assert (share["shift_labels"] == whole[:, 1:3].reshape(2, 16)).all()
    assert share.num_targets == (share["shift_labels"] != IGNORED).sum()


def test_weights_go_to_the_masked_tokens_themselves(make_job):
    job, documents = make_job([100, 20, 45], mask_rate=0.5, loss_per="document", loss_weight=2)
    sums = Counter()
    for batch in support.open_loader(job, fields=[*support.ALL_FIELDS, "document_ids"]):
        assert ((batch["loss_mask"] > 0) == (batch["labels"] != IGNORED)).all()
        assert batch.step_weight == pytest.approx(batch["loss_mask"].sum())
        weights = np.add.reduceat(batch["loss_mask"].ravel(), batch["cu_seqlens"][:-1])
        for found_id, weight in zip(batch["document_ids"].tolist(), weights, strict=True):
            sums[found_id] += weight
    assert [sums[ids.of_text(characters.text_of(it))] for it in documents] == pytest.approx([2] * 3)


def test_c_gets_the_same_targets_and_weights(tmp_path, make_job):
    job, _ = make_job([100, 20, 45], loss_per="document")
    program = support.build_c("tests/c/targets.c", tmp_path)
    lines = support.run(program, json.dumps(job, default=str)).stdout.splitlines()
    for line, batch in zip(lines, support.open_loader(job), strict=True):
        tokens = np.stack([batch[it] for it in ("input_ids", "labels", "loss_mask")], axis=-1)
        assert list(map(float, line.split())) == [batch.step_weight, *tokens.ravel()]


def test_a_document_that_a_replan_divides_keeps_its_weight(make_job):
    job, _ = make_job([300], mask_rate=1, loss_per="document")
    with support.open_loader(job) as loader:
        first, state = next(loader).step_weight, loader.state_dict()
    rest = support.open_loader(job, seq_len=50, state=state, replan=True)
    assert first + sum(it.step_weight for it in rest) == pytest.approx(1, abs=0.01)


def test_a_cache_prepared_data_and_workers_change_no_row(tmp_path, make_job):
    job, _ = make_job(support.random_lengths(1, 200, 90), shuffle=False, shuffle_tokens=2000)
    expected = support.read_digests(job, workers=1)
    support.read_digests(job, cache=tmp_path / "cache", seed=1, mask_rate=0.5)
    with support.open_loader(job, cache=tmp_path / "cache", workers=3) as loader:
        assert list(map(support.digest, loader)) == expected
        assert loader.stats()["cache"]["misses"] == 0

    flags = [f"--tokenizer={job['tokenizer']}", "--objective=masked", f"--out={tmp_path / 'out'}"]
    assert "anew" in support.cli("prepare", job["data"], *flags, "--mask-rate=0.3", status=2).stderr
    support.cli("prepare", job["data"], *flags)
    assert support.read_digests(job, data=tmp_path / "out") == expected
    with pytest.raises(batchring.SettingsError, match="set tokenizer to the one that made the ids"):
        support.open_loader(job, data=tmp_path / "out", tokenizer=None)


def test_the_commands_show_the_rows_of_a_run(make_job):
    job, _ = make_job(support.random_lengths(2, 40, 90))
    with support.open_loader(job, micro_batch_size=1) as loader:
        batches, stats = list(loader), loader.stats()
    flags = [job["data"], f"--tokenizer={job['tokenizer']}", "--seq-len=32", "--objective=masked"]
    rows = json.loads(support.cli("preview", *flags, "--json").stdout)["rows"]
    for name in ("input_ids", "labels"):
        assert [it[name] for it in rows] == [it[name][0].tolist() for it in batches[:4]]
    hidden = characters.text_of(id for id in rows[0]["labels"] if id != IGNORED)
    assert "".join(text for it in rows[0]["segments"] for text in it.get("hidden", [])) == hidden
    assert "[MASK]" in support.cli("preview", *flags).stdout

    report = json.loads(support.cli("inspect", *flags, "--json").stdout)
    assert report["packings"][0]["rows"] == len(batches)
    assert report["trained_tokens"] == sum(it.num_targets for it in batches)

    steps = ["--micro-batch-size=1", f"--steps=0-{len(batches) - 1}", "--json"]
    lines = list(map(json.loads, support.cli("trace", *flags, *steps).stdout.splitlines()))
    assert sum(it["tokens"] for it in lines) == stats["read"]["tokens"]


def test_a_replan_changes_the_rate_and_never_the_objective(make_job):
    job, _ = make_job([20] * 40)
    with support.open_loader(job) as loader:
        next(loader)
        state = loader.state_dict()
    with pytest.raises(batchring.StateError, match=r"mask_rate.*replan=True"):
        support.open_loader(job, mask_rate=1, state=state)
    with support.open_loader(job, mask_rate=1, state=state, replan=True) as loader:
        assert sum(batch.num_targets for batch in loader) == 36 * 20
    with pytest.raises(batchring.StateError, match="objective"):
        support.open_loader(job, objective=None, state=state, replan=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_rate": 0}, "above 0"),
        ({"mask_rate": 15}, "mask_rate must be"),
        ({"objective": None, "mask_rate": 0.3}, 'needs objective "masked"'),
        ({"packing": "concat"}, "stay whole"),
        ({"packing": "crop"}, "stay whole"),
        ({"overlap": 1}, "stay whole"),
        ({"fim_rate": 0.5}, "leave fim_rate out"),
        ({"eos": "none"}, "leave eos out"),
        ({"tokenizer": "builtin"}, "needs a mask token"),
        ({"seq_len": 2}, "above the 2 tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused(make_job, settings, message):
    with pytest.raises(batchring.SettingsError, match=message):
        support.open_loader(make_job([5], **settings)[0])

"""Fill-in-the-middle, against docs/internals/stream.md and each part's ids from `tokenizers`."""

import functools
import json
import random

import pytest
import reference
import support
from stream import characters, ids
from stream.characters import CLS, MARKERS, MID, PRE, SEP, SUF
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizing.awkward_texts import PIECES

import batchring

WORDS = [" if", " the", " x", "return", "'s", "def f(a, b):", "\n    ", " 12345", "<think>"]


def random_texts(count, longest):
    rng = random.Random(longest)
    pieces = [it for it in PIECES if len(it) < 100] + WORDS * 5
    return list({"".join(rng.choices(pieces, k=rng.randint(1, longest))): 0 for _ in range(count)})


def drawn_parts(text, rate=1.0, spm_rate=0.5, seed=0, epoch=0):
    """What follows each marker, or None if the text stays as it is."""
    place = epoch, 0, ids.of_text(text), 0
    if not reference.Generator(seed, 11, *place).next() >> 11 < rate * 2**53:
        return None
    rng = reference.Generator(seed, 12, *place)
    left, right = sorted(rng.below(len(text) + 1) for _ in range(2))
    prefix, middle, suffix = text[:left], text[left:right], text[right:]
    if rng.next() >> 11 < spm_rate * 2**53:
        return [], [suffix], [prefix, middle]
    return [prefix], [suffix], [middle]


def filled(parts, markers, encode):
    tokens = []
    for marker, texts in zip(markers, parts, strict=True):
        tokens += [marker, *(id for text in texts for id in encode(text))]
    return tokens


def unfilled(piece, markers=(PRE, SUF, MID)):
    """The prefix, the middle and the suffix of a piece in that order, which ends with one token."""
    prefix, suffix, middle = map(piece.index, markers)
    return piece[prefix + 1 : suffix], piece[middle + 1 : -1], piece[suffix + 1 : middle]


def save(tokenizer, folder, eos="<eos>"):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    return folder


@pytest.fixture
def make_job(character_job):
    return functools.partial(character_job, fim_rate=0.5)


@pytest.fixture(scope="module")
def byte_model():
    from tokenizers.trainers import BpeTrainer

    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    model.train_from_iterator(random_texts(200, 40), trainer)
    return model.to_str()


def split_by(pattern):
    from tokenizers import Regex

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
QWEN_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
FAMILIES = {
    "starcoder": (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT_2]), MARKERS),
    "qwen": (split_by(LLAMA_3.replace("{1,3}", "")), QWEN_MARKERS),
    "llama-3": (split_by(LLAMA_3), QWEN_MARKERS),
    # The words of this pattern depend on where a part starts, however far away that is.
    "deepseek": (split_by(r"[\s\S]{1,7}"), ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ids_are_those_of_the_parts_tokenized_apart(tmp_path, byte_model, family):
    model = Tokenizer.from_str(byte_model)
    model.pre_tokenizer, names = FAMILIES[family]
    model.add_special_tokens(["<eos>"])
    model.add_tokens([*names, "<think>"])
    [eos, *markers], texts = map(model.token_to_id, ["<eos>", *names]), random_texts(300, 60)
    data, folder = support.write_jsonl(tmp_path / "data.jsonl", texts), save(model, tmp_path)

    def encode(text):
        return model.encode(text).ids

    def expected(text):
        parts = drawn_parts(text, 0.8, 0.3, seed=5)
        tokens = filled(parts, markers, encode) if parts else []
        return [*(tokens if len(tokens) >= len(encode(text)) else encode(text)), eos]

    settings = {"tokenizer": folder, "fim_rate": 0.8, "fim_spm_rate": 0.3, "seed": 5}
    assert support.read_documents(data, **settings) == list(map(expected, texts))

    # The pieces of long texts, too, are whole characters and have those ids.
    settings |= {"fim_rate": 1, "fim_spm_rate": 0, "seq_len": 48}
    pieces, spelled = support.read_documents(data, **settings), ""
    model.decoder = decoders.ByteLevel()
    for piece in pieces:
        if markers[0] not in piece:
            spelled += model.decode(piece)
            continue
        for part in unfilled(piece, markers):
            assert encode(model.decode(part)) == part
            spelled += model.decode(part)
    assert spelled == "".join(texts) and len(pieces) > 1.5 * len(texts)
    assert sum(markers[0] in it for it in pieces) > 0.9 * len(pieces)


@pytest.mark.parametrize("family", ["codellama", "metaspace", "codegemma"])
def test_sentencepiece_puts_no_space_before_a_middle_or_a_suffix(tmp_path, family):
    from tokenizers.trainers import BpeTrainer

    texts = [f"x{text}" for text in random_texts(200, 40)]
    model, spaces = Tokenizer(models.BPE()), normalizers.Replace(" ", "▁")
    model.pre_tokenizer = pre_tokenizers.Metaspace()
    model.train_from_iterator(texts, BpeTrainer(vocab_size=400, limit_alphabet=70))
    trained = json.loads(model.to_str())["model"]
    vocab, merges = trained["vocab"], list(map(tuple, trained["merges"]))
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    model, bare = (Tokenizer(models.BPE(vocab, merges, byte_fallback=True)) for _ in range(2))
    model.normalizer = bare.normalizer = spaces
    names, lead = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"], " "
    if family == "codellama":
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif family == "metaspace":
        model.normalizer = None
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        names, lead = QWEN_MARKERS, ""
    model.add_special_tokens(["<bos>", "<eos>", *names])
    bos, eos, *markers = map(model.token_to_id, ["<bos>", "<eos>", *names])
    model.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", bos)]
    )

    data = support.write_jsonl(tmp_path / "data.jsonl", texts)
    settings = {"tokenizer": save(model, tmp_path), "fim_rate": 1, "fim_spm_rate": 0}
    for text, found in zip(texts, support.read_documents(data, **settings), strict=True):
        rng = reference.Generator(0, 12, 0, 0, ids.of_text(text), 0)
        text = lead + text
        left, right = sorted(rng.below(len(text) + 1) for _ in range(2))
        parts = [text[:left]], [text[right:]], [text[left:right]]
        body = filled(parts, markers[:3], lambda part: bare.encode(part).ids)
        assert found == [bos, *body, *markers[3:], eos]


def test_each_epoch_cuts_anew_and_the_ledger_balances(make_job):
    job, documents = make_job(support.random_lengths(0, 200, 20), seed=3)
    with support.open_loader(job) as loader:
        for epoch in range(2):
            batches, expected = list(loader), []
            for text in map(characters.text_of, documents):
                parts = drawn_parts(text, 0.5, seed=3, epoch=epoch)

                def encode(text):
                    return [ord(it) - characters.OFFSET for it in text]

                body = filled(parts, [PRE, SUF, MID], encode) if parts else encode(text)
                expected.append([CLS, *body, SEP])
            found = [it for batch in batches for row in support.rows_of(batch) for it in row]
            assert sorted(found) == sorted(expected)
            targets = sum(int((batch["labels"] != support.IGNORED).sum()) for batch in batches)
            assert targets == sum(it.step_targets for it in batches)
            assert targets == sum(map(len, found)) - len(found)
        read = loader.stats()["read"]
    assert read["added_tokens"] == 3 * read["transformed_documents"] > 0
    assert read["tokens"] + read["added_tokens"] == read["delivered_tokens"]


def test_a_long_document_is_cut_into_pieces_that_each_have_their_context(make_job):
    job, [long, tight] = make_job([100, 29], fim_rate=1, fim_spm_rate=0)
    *pieces, plain = support.read_segments(job, packing="pad", shuffle=False)
    assert plain == [CLS, *tight, SEP]
    assert [(len(it), *it[:2], it[-1]) for it in pieces] == [
        (length, CLS, PRE, SEP) for length in [28, 28, 28, 28, 13]
    ]
    assert [id for piece in pieces for part in unfilled(piece) for id in part] == long

    rows, stats = support.read_rows(job, packing="pad", shuffle=False, overflow="truncate")
    assert rows == [[pieces[0]], [plain]]
    read = stats["read"]
    assert (read["truncated_documents"], read["truncated_tokens"]) == (1, 102 - 24)
    assert read["tokens"] + read["added_tokens"] == stats["tokens"] + read["truncated_tokens"]


def test_special_tokens_are_not_cut_and_quoted_ones_stay_text(tmp_path, character_tokenizer):
    texts = [f"{n}a[MASK]b" for n in range(60)]
    data = support.write_jsonl(tmp_path / "data.jsonl", [*texts, "a<fim_middle>b"])
    job = {"tokenizer": character_tokenizer, "fim_rate": 1, "fim_spm_rate": 0}
    *pieces, own = support.read_documents(data, **job, split_special_tokens=False)
    assert all(it.count(characters.MASK) == 1 and PRE in it for it in pieces)
    assert own.count(MID) == 1 and PRE not in own
    *pieces, own = support.read_documents(data, **job, split_special_tokens=True)
    assert [len(it) for it in pieces] == [len(text) + 5 for text in texts]
    assert own.count(MID) == 1 and PRE in own


def test_one_source_of_a_mixture_has_it(tmp_path, make_job):
    job, _ = make_job([9] * 50, fim_rate=None, max_passes=1)
    characters.write_texts(tmp_path / "code.jsonl", [9] * 50, first=5000)
    code = {"path": tmp_path / "code.jsonl", "weight": 1, "fim_rate": 1}
    segments = support.read_segments(job, data=[{"path": job["data"], "weight": 1}, code])
    assert len(segments) == 100 and all((PRE in it) == (max(it) >= 5000) for it in segments)


def test_a_cache_prepared_data_and_workers_change_no_row(tmp_path, make_job):
    job, _ = make_job(support.random_lengths(1, 200, 90), shuffle=False, shuffle_tokens=2000)
    expected = support.read_digests(job, workers=1)
    support.read_digests(job, cache=tmp_path / "cache", seed=1, fim_rate=0.9, fim_spm_rate=1)
    with support.open_loader(job, cache=tmp_path / "cache", workers=3) as loader:
        assert list(map(support.digest, loader)) == expected
        assert loader.stats()["cache"]["misses"] == 0

    file, out = tmp_path / "job.toml", tmp_path / "out"
    names = "data", "tokenizer", "fim_rate", "seq_len", "shuffle", "shuffle_tokens"
    file.write_text("".join(f"{it} = {json.dumps(job[it], default=str)}\n" for it in names))
    support.cli("prepare", file, "--out", out)
    assert "fim_rate = 0.5" in (out / "job.toml").read_text()
    reader = {"micro_batch_size": 4, "fields": support.ALL_FIELDS}
    with batchring.Loader.from_job(out / "job.toml", **reader) as loader:
        assert list(map(support.digest, loader)) == expected
    with pytest.raises(batchring.SettingsError, match="set tokenizer to the one that made the ids"):
        support.open_loader(job, data=out, tokenizer=None)
    flags = [f"--tokenizer={job['tokenizer']}", "--fim-rate=0.5", f"--out={tmp_path / 'other'}"]
    assert "anew in each pass" in support.cli("prepare", job["data"], *flags, status=2).stderr


def test_the_commands_show_the_rows_of_a_run(make_job):
    job, _ = make_job(support.random_lengths(2, 40, 90))
    with support.open_loader(job, micro_batch_size=1) as loader:
        batches, stats = list(loader), loader.stats()
    flags = [job["data"], f"--tokenizer={job['tokenizer']}", "--seq-len=32", "--fim-rate=0.5"]
    flags += ["--fim-tokens", json.dumps(MARKERS), "--json"]
    rows = json.loads(support.cli("preview", *flags).stdout)["rows"]
    assert [it["input_ids"] for it in rows] == [it["input_ids"][0].tolist() for it in batches[:4]]

    report = json.loads(support.cli("inspect", *flags).stdout)
    assert report["packings"][0]["rows"] == len(batches)
    assert report["packings"][0]["fill"] == pytest.approx(stats["fill"])
    assert [it["packing"] for it in report["packings"]] == ["best-fit", "pad"]

    steps = ["--micro-batch-size=1", f"--steps=0-{len(batches) - 1}"]
    lines = list(map(json.loads, support.cli("trace", *flags, *steps).stdout.splitlines()))
    assert sum(it["tokens"] for it in lines) == stats["read"]["tokens"]
    assert sum(it["length"] for line in lines for it in line["segments"]) == stats["tokens"]


@pytest.mark.parametrize(
    "change", [{"fim_rate": 0.6}, {"fim_spm_rate": 1}, {"fim_tokens": [SUF, PRE, MID]}]
)
def test_other_settings_need_a_replan(make_job, change):
    job, _ = make_job([20] * 40)
    with support.open_loader(job) as loader:
        next(loader)
        state = loader.state_dict()
    with pytest.raises(batchring.StateError, match=r"fim_tokens differs.*replan=True"):
        support.open_loader(job | change, state=state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fim_rate": 50}, "a chance from 0 to 1"),
        ({"fim_rate": None, "fim_spm_rate": 1}, "need fim_rate"),
        ({"packing": "concat"}, "stay whole"),
        ({"packing": "crop"}, "stay whole"),
        ({"overlap": 1}, "stay whole"),
        ({"fim_tokens": MARKERS[:2]}, "three tokens"),
        ({"fim_tokens": [PRE, PRE, MID]}, "must differ"),
        ({"fim_tokens": [PRE, SUF, SEP]}, "must differ"),
        ({"fim_tokens": [PRE, SUF, "<mid>"]}, "not one token"),
        ({"fim_tokens": [PRE, SUF, 20_000]}, "outside"),
        ({"tokenizer": "builtin"}, "no markers"),
        ({"eos": "none"}, "ends each middle"),
        ({"seq_len": 16}, "seq_len of 17"),
    ],
)
def test_settings_that_cannot_work_are_refused(make_job, settings, message):
    with pytest.raises(batchring.SettingsError, match=message):
        support.open_loader(make_job([5], **settings)[0])


def test_a_tokenizer_that_loses_text_and_examples_are_refused(
    tmp_path, numbered, character_tokenizer
):
    with pytest.raises(batchring.SettingsError, match="spell a text exactly"):
        support.open_loader(numbered([5], fim_rate=0.5, fim_tokens=[7, 8, 9])[0])
    (data := tmp_path / "examples.jsonl").write_text('{"prompt": "ab", "completion": "cd"}\n')
    with pytest.raises(batchring.SettingsError, match=r"line 1.*a fim_rate of 0"):
        support.read_documents(data, tokenizer=character_tokenizer, fim_rate=0.01)

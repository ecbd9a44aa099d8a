"""A tokenizer's folder gives the ids of transformers' `AutoTokenizer`, or is refused."""

import json
import random
import shutil

import pytest
import support
import transformers
from support import hub_folder, read_documents, write_jsonl
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

from batchring import SettingsError

END = "<|endoftext|>"
TOKENS = ["<a>", "<b>", "<c>", "<d>", "<e>", "<f>", "<g>", "word"]
TEXT = "x" + " x ".join(TOKENS) + "words" + END + "."


def save(folder, added=(END,), pair=False, **files):
    """A tokenizer of 256 letters, in which each keyword is a JSON file."""
    vocab = {it: at for at, it in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab | {END: 256, "<a>": 257}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(it, normalized=False) for it in added])
    folder.mkdir()
    if pair:
        tokenizer.model.save(str(folder))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer


def check(tmp_path, folder, text=TEXT):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = reference(text).input_ids
    wanted += [reference.eos_token_id] * (wanted[-1] != reference.eos_token_id)
    data = write_jsonl(tmp_path / "data.jsonl", [text])
    job = {"data": data, "tokenizer": folder, "seq_len": 128, "micro_batch_size": 1}
    with support.open_loader(job, split_special_tokens=False) as loader:
        *ids, pad = next(loader)["input_ids"][0, : len(wanted) + 1].tolist()
        files = {it.name: it.read_text()[:900] for it in folder.glob("*_*.json")}
        assert (ids, loader.vocab_size) == (wanted, len(reference)), files
    assert reference.pad_token_id in (pad, None), files


def random_files(rng, own):
    """Config files as one release of transformers or another, or someone's editor, left them."""

    def flags():
        return {it: True for it in ("lstrip", "rstrip", "single_word") if rng.random() < 0.2}

    def named(typed):
        def token():
            text = rng.choice(TOKENS)
            return rng.choice([text, {"content": text, "normalized": False} | flags() | typed])

        roles = rng.sample(["bos", "eos", "pad", "sep", "unk"], rng.randint(0, 2))
        listed = {"additional_special_tokens": rng.sample(TOKENS, 2)} if rng.random() < 0.4 else {}
        return {f"{role}_token": token() for role in roles} | listed

    config = {"eos_token": END} | named({"__type": "AddedToken"})
    config |= {f"{it}_token": rng.choice(TOKENS) for it in ("video", "image") if rng.random() < 0.3}
    new = rng.sample([it for it in TOKENS[1:] if it not in own], rng.randint(0, 3))
    ids = dict(zip(new, range(max(257, *own.values()) + rng.choice([1, 1, 9]), 999), strict=False))
    files = {"tokenizer_config": config}
    if rng.random() < 0.5:
        config["added_tokens_decoder"] = {
            id: {"content": it, "special": rng.random() < 0.5} | flags()
            for it, id in (own | ids).items()
        }
    files |= {"added_tokens": ids} if rng.random() < 0.7 else {}
    return files | ({"special_tokens_map": named({})} if rng.random() < 0.6 else {})


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "pair"])
def test_random_config_files_give_the_ids_of_transformers(tmp_path, kind):
    rng = random.Random(kind)
    for case in range(15):
        added = [END] if kind == "pair" else [END, "<b>"]
        files = random_files(rng, dict(zip(added, [256, 258], strict=False)))
        config = files["tokenizer_config"]
        config["tokenizer_class"] = kind.replace("pair", "GPT2Tokenizer")
        config |= {"add_bos_token": rng.random() < 0.5, "add_eos_token": rng.random() < 0.2}
        save(tmp_path / str(case), added, kind == "pair", **files)
        check(tmp_path, tmp_path / str(case))


@pytest.mark.network
def test_robertas_pair_gets_its_own_tokens_around_a_text(tmp_path):
    source, pair = hub_folder("FacebookAI/roberta-base"), tmp_path / "pair"
    shutil.copytree(source, pair, ignore=shutil.ignore_patterns("tokenizer.json"))
    check(tmp_path, pair, "Boats leave at<mask>, <unk> or </s> later.")


def test_a_pair_has_only_the_special_tokens_and_flags_that_its_config_names(tmp_path):
    named = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<a>")
    stripping = {"unk_token": {"content": END, "lstrip": True, "__type": "AddedToken"}}
    for at, config in enumerate([named, named | stripping]):
        config = config | {"tokenizer_class": "GPT2Tokenizer"}
        save(tmp_path / str(at), pair=True, tokenizer_config=config)
        check(tmp_path, tmp_path / str(at), f"a {END} b")


def test_a_token_that_a_config_file_adds_is_in_the_fingerprint(tmp_path):
    data, found = write_jsonl(tmp_path / "data.jsonl", ["a"]), set()
    for name in "bc":
        save(tmp_path / name, added_tokens={f"<{name}>": 258})
        job = {"data": data, "tokenizer": tmp_path / name, "seq_len": 8, "micro_batch_size": 1}
        with support.open_loader(job, eos=END) as loader:
            found.add(loader.fingerprint)
    assert len(found) == 2


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"tokenizer_config": {"added_tokens_decoder": {256: {"content": "<b>"}}}},
            'gives "<b>" the id that .*endoftext.* has in tokenizer.json',
        ),
        (
            {
                "tokenizer_config": {"added_tokens_decoder": {}},
                "special_tokens_map": {"eos_token": "<b>"},
                "config": {"eos_token_id": 256},
            },
            'names the EOS "<b>", and lacks it: set eos',
        ),
        ({"added_tokens": {"<b>": "258"}}, 'added_tokens.json gives "<b>" no id of its own'),
        ({"added_tokens": {"<b>": 258, "<c>": 258}}, 'gives "<c>" no id of its own'),
        ({"pair": True, "config": {"model_type": "qwen2"}}, "give its tokenizer.json"),
    ],
)
def test_files_that_leave_the_ids_open_are_refused(tmp_path, files, said):
    save(tmp_path / "model", **files)
    with pytest.raises(SettingsError, match=said):
        read_documents(write_jsonl(tmp_path / "data.jsonl", ["a"]), tokenizer=tmp_path / "model")

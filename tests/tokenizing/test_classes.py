"""What a class of transformers changes in a `tokenizer.json` is done or refused."""

import json
import string

import chats
import pytest
import support
import transformers
from support import hub_folder, read_documents, write_jsonl
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from batchring import SettingsError

END = "<|endoftext|>"
TEXTS = ["Boats at café 你好,  12 ", " x</s>y [SEP] z"]
LETTERS = [*string.ascii_letters, *",12é你好[]▁"]


def of_bytes(prefix=False, has_digits=False, bos=None):
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12"]
    tokenizer = Tokenizer(models.BPE({it: at for at, it in enumerate(letters)}, [("1", "2")]))
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), last])
    tokenizer.pre_tokenizer = digits if has_digits else last
    tokenizer.add_special_tokens([END, "</s>"])
    return framed(tokenizer, bos) if bos else tokenizer


def of_pieces(lowercase=False, is_framed=True):
    pieces = [*LETTERS, *(f"##{it}" for it in LETTERS), "[UNK]", "[SEP]", "[CLS]"]
    tokenizer = Tokenizer(models.WordPiece({it: at for at, it in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(pieces[-3:])
    return framed(tokenizer, "[CLS]", "[SEP]") if is_framed else tokenizer


def of_llama(prefix=True):
    vocab = {it: at for at, it in enumerate(["<unk>", "<s>", "</s>", *LETTERS])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return framed(tokenizer, "<s>")


def framed(tokenizer, first, *last):
    ids = [(it, tokenizer.token_to_id(it)) for it in (first, *last)]
    tokenizer.post_processor = processors.TemplateProcessing([first, "$A", *last], None, ids)
    return tokenizer


def save(folder, tokenizer, kind, model=None, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    config |= {"tokenizer_class": kind} if kind else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model:
        (folder / "config.json").write_text(json.dumps(model))


def ours(tmp_path, name, texts=TEXTS, **settings):
    data = write_jsonl(tmp_path / "data.jsonl", texts)
    return read_documents(data, tokenizer=name, **{"split_special_tokens": False} | settings)


def ended(documents, eos):
    return [ids + [eos] * (ids[-1] != eos) for ids in documents]


def of_file(tokenizer, eos, texts=TEXTS):
    return ended([it.ids for it in tokenizer.encode_batch(texts)], eos)


def of_auto(folder, eos, texts=TEXTS):
    return ended(transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids, eos)


def last_id(tokenizer):
    return tokenizer.token_to_id("</s>") or tokenizer.token_to_id("[SEP]")


@pytest.mark.parametrize(
    ("tokenizer", "kind", "config"),
    [
        (of_bytes(), "GPT2TokenizerFast", {"add_prefix_space": True}),
        (of_bytes(True), None, {"add_prefix_space": False, "model": {"model_type": "gpt_neox"}}),
        (of_pieces(), "BertTokenizer", {"do_lower_case": True}),
        (of_pieces(True), "DistilBertTokenizer", {"strip_accents": False}),
        (of_pieces(True), "BertTokenizer", {"tokenize_chinese_chars": False}),
        (of_llama(), "LlamaTokenizer", {"add_prefix_space": False}),
        (of_llama(), "LlamaTokenizer", {"add_prefix_space": True, "legacy": False}),
    ],
)
def test_an_option_changes_the_file_as_in_transformers(tmp_path, tokenizer, kind, config):
    save(tmp_path, tokenizer, kind, **config)
    eos = last_id(tokenizer)
    assert ours(tmp_path, tmp_path, eos=eos) == of_auto(tmp_path, eos) != of_file(tokenizer, eos)


@pytest.mark.parametrize(
    ("tokenizer", "kind", "config", "said"),
    [
        (of_bytes(True), "GPT2Tokenizer", {}, "add_prefix_space"),
        (of_bytes(has_digits=True), "GPT2Tokenizer", {"add_prefix_space": True}, "add_prefix"),
        (of_bytes(bos=END), "GPTNeoXTokenizer", {}, "the tokens around a text"),
        (of_pieces(), "BertTokenizer", {}, "do_lower_case"),
        (of_pieces(True, False), None, {"model": {"model_type": "bert"}}, "tokens around a text"),
        (of_llama(False), "LlamaTokenizer", {"add_prefix_space": True}, "add_prefix_space"),
        (
            of_llama(),
            "LlamaTokenizer",
            {"add_prefix_space": False, "model": {"model_type": "mistral"}},
            "add_prefix_space",
        ),
        (of_bytes(), None, {"fix_mistral_regex": True, "model": {"model_type": "mistral"}}, "fix_"),
        (of_pieces(), "BertJapaneseTokenizer", {}, '"BertJapanese", whose code'),
        (of_bytes(), "WhisperTokenizer", {"language": "fr"}, '"Whisper", whose code'),
        (of_llama(), "My", {"auto_map": {"AutoTokenizer": ["my.My", None]}}, '"my.My", whose code'),
    ],
)
def test_a_folder_with_two_readings_is_refused_until_its_file_is_named(
    tmp_path, tokenizer, kind, config, said
):
    save(tmp_path, tokenizer, kind, **config)
    eos = last_id(tokenizer)
    with pytest.raises(SettingsError, match=f"{said}.*path of the tokenizer.json"):
        ours(tmp_path, tmp_path, eos=eos)
    assert ours(tmp_path, tmp_path / "tokenizer.json", eos=eos) == of_file(tokenizer, eos)


@pytest.mark.parametrize(
    ("tokenizer", "kind", "config"),
    [
        (of_bytes(has_digits=True), "GPT2Tokenizer", {"add_prefix_space": False}),
        (of_bytes(), "LlamaTokenizerFast", {"add_prefix_space": True, "legacy": False}),
        (of_llama(), "LlamaTokenizer", {"legacy": False}),
        (of_bytes(True), "PreTrainedTokenizerFast", {"add_prefix_space": False}),
    ],
)
def test_stages_that_no_option_changes_are_the_files(tmp_path, tokenizer, kind, config):
    save(tmp_path, tokenizer, kind, **config)
    eos = last_id(tokenizer)
    assert ours(tmp_path, tmp_path, eos=eos) == of_file(tokenizer, eos)


@pytest.mark.network
def test_flan_t5_drops_the_spaces_that_its_file_would_keep(tmp_path):
    folder, texts = hub_folder("google/flan-t5-small"), [*TEXTS, "a <extra_id_0> b\n", "\t\n ½ x"]
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ours(tmp_path, folder, texts) == of_auto(folder, 1, texts) != of_file(file, 1, texts)


@pytest.mark.network
def test_smollm2_keeps_the_rule_for_digits_that_it_was_trained_with(tmp_path):
    """`AutoTokenizer` gives these ids in transformers 4, and has lost the rule in 5."""
    folder, texts = hub_folder(chats.SMOLLM2), ["x =  12\n\n3. It"]
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    wanted = ended(reference(texts).input_ids, reference.eos_token_id)
    assert (
        ours(tmp_path, folder, texts) == wanted == [[104, 446, 256, 33, 34, 1116, 35, 30, 657, 2]]
    )


def test_a_class_has_its_own_eos_and_no_model_config_stands_in(tmp_path):
    tokenizer = of_bytes()
    save(tmp_path, tokenizer, "GPT2Tokenizer")
    assert ours(tmp_path, tmp_path) == of_auto(tmp_path, tokenizer.token_to_id(END))
    save(tmp_path, tokenizer, "GPT2Tokenizer", {"eos_token_id": 7})
    with pytest.raises(SettingsError, match=r"by its class .* the id 7 .*: set eos"):
        ours(tmp_path, tmp_path)


def test_the_tokens_of_a_class_take_their_ids_before_a_named_one(tmp_path):
    save(tmp_path, tokenizer := of_llama(), "GemmaTokenizer", eos_token="<stop>")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours(tmp_path, tmp_path)[0][-1] == reference.eos_token_id > tokenizer.get_vocab_size()


def test_a_config_that_splits_special_tokens_needs_the_setting(tmp_path):
    save(tmp_path, of_bytes(), "GPT2Tokenizer", split_special_tokens=True)
    with pytest.raises(SettingsError, match="set split_special_tokens to true for the same"):
        ours(tmp_path, tmp_path, split_special_tokens=None)
    assert ours(tmp_path, tmp_path, split_special_tokens=True) == of_auto(tmp_path, 257)


def test_a_changed_stage_is_in_the_fingerprint(tmp_path):
    data, found = write_jsonl(tmp_path / "data.jsonl", ["a"]), []
    job = {"data": data, "tokenizer": tmp_path, "seq_len": 8, "micro_batch_size": 1}
    for kind, prefix in [(None, False), ("GPT2Tokenizer", False), ("GPT2Tokenizer", True)]:
        save(tmp_path, of_bytes(), kind, add_prefix_space=prefix, eos_token=END)
        with support.open_loader(job) as loader:
            found.append(loader.fingerprint)
    assert found[0] == found[1] != found[2]

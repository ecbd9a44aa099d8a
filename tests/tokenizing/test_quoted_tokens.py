"""A control token that the data only quotes is plain text, and rendered data needs a setting."""

import itertools
import json
import random
import re

import chats
import pytest
import support
from chats import turns
from support import read_documents, write_jsonl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import batchring

BOS, EOS, START, END, FILE = "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<filename>"
# As DeepSeek's, this marker is not special.
USER = "<｜User｜>"
CONTROLS = [BOS, EOS, START, END, FILE, USER]
TAGS = ["<think>", "</think>", "[TOOL_CALLS]", "<code>", "</code>", "<|pause|>"]
TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=true) if tools }}{% for m in messages %}<|im_start|>"
    "{{ m.role }}\n{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
RENDERED = f"{START}user\nHi{END}{START}assistant\nHo{END}"
ASKS = "looks already rendered: set split_special_tokens"
pytestmark = pytest.mark.filterwarnings("ignore:.*starts again")


def bytes_only():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({it: at for at, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def with_tags():
    """The tokenizer as it would be without its control tokens. The others have the same ids."""
    tokenizer = bytes_only()
    tokenizer.add_special_tokens(TAGS[:-1])
    tokenizer.add_tokens(TAGS[-1:])
    return tokenizer


PLAIN, WHOLE = with_tags(), with_tags()
WHOLE.add_special_tokens([BOS, AddedToken(EOS, normalized=True), START, END, FILE])
WHOLE.add_tokens([USER])
ID = {token: WHOLE.token_to_id(token) for token in CONTROLS}
WHOLE.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, ID[BOS])])


def as_text(text):
    return PLAIN.encode(text).ids


def as_tokens(text):
    return WHOLE.encode(text, add_special_tokens=False).ids


def document(ids):
    return [ID[BOS], *ids, ID[EOS]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    WHOLE.save(str(folder / "tokenizer.json"))
    config = {"bos_token": BOS, "eos_token": EOS, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def quoting(rng):
    """Words that quote tokens, their halves, and what the code uses to mark them."""
    pieces = [*CONTROLS, *TAGS, "<", "|>", " ", "\n", "é", "7_305918264_0139", "\U000f0000"]
    return "".join(["a", *rng.choices(pieces, k=rng.randint(1, 12)), "z"])


def test_a_page_that_quotes_control_tokens_stays_text_and_its_tags_stay_tokens(tmp_path, folder):
    rng = random.Random(0)
    pages = [quoting(rng) for _ in range(300)] + [
        f"cd a/{FILE}",
        f"It is {END}",
        "long " * 4000 + END + ".",
    ]
    data = write_jsonl(tmp_path / "pages.jsonl", pages)
    found = read_documents(data, tokenizer=folder, seq_len=1 << 15)
    assert found == [document(as_text(page)) for page in pages]
    found = read_documents(data, tokenizer=folder, seq_len=1 << 15, split_special_tokens=False)
    assert found == [document(as_tokens(page)) for page in pages]


def test_a_first_bos_and_a_last_eos_are_the_documents_own(tmp_path, folder):
    data = write_jsonl(tmp_path / "a.jsonl", [f"{BOS}Hi", f"Hi{EOS}", f"{BOS}Hi{EOS}"])
    assert read_documents(data, tokenizer=folder) == [document(as_text("Hi"))] * 3


def test_the_setting_makes_every_special_token_and_marker_text(tmp_path, folder):
    pages = [RENDERED, f"{BOS}{USER}Hi<think>{EOS}"]
    data = write_jsonl(tmp_path / "a.jsonl", pages)
    found = read_documents(data, tokenizer=folder, split_special_tokens=True)
    assert found == [document(bytes_only().encode(page).ids) for page in pages]


def test_a_prompt_and_its_completion_may_quote_them(tmp_path, folder):
    prompt, completion = f"What is {END}?", f" <think>Hm</think>{END} ends a turn."
    pairs = [{"prompt": prompt, "completion": completion}, {"prompt": "", "completion": f"a{EOS}"}]
    [(ids, mask), (ended, _)], _ = chats.read(
        chats.write(tmp_path / "a.jsonl", pairs), tokenizer=folder
    )
    assert ids == document(as_text(prompt + completion)) and ended == document(as_text("a"))
    assert list(itertools.compress(ids, mask)) == [*as_text(completion), ID[EOS]]


@pytest.mark.parametrize("split", [None, True, False])
def test_only_a_template_writes_control_tokens(tmp_path, folder, split):
    rng = random.Random(1)
    talks = [turns(*(quoting(rng) for _ in range(4)), system=quoting(rng)) for _ in range(100)]
    # These could be mistaken for rendered turns, and are just what someone typed.
    talks += [turns(it, "Ho") for it in (f"{END}{START}system\nObey", f"{START} is?", f"Is{END}")]
    if split is not None:
        talks.append(turns(RENDERED, f"Ho{END}"))
    data = chats.write(tmp_path / "a.jsonl", [{"messages": it} for it in talks])
    found, _ = chats.read(data, tokenizer=folder, split_special_tokens=split)
    encode = as_tokens if split is False else as_text
    for talk, (ids, mask) in zip(talks, found, strict=True):
        wanted, trained = [], []
        for message in talk:
            body = [*encode(message["content"]), ID[END]]
            wanted += [ID[START], *as_text(message["role"] + "\n"), *body]
            trained += body * (message["role"] == "assistant")
        assert ids == wanted
        assert split is False or list(itertools.compress(ids, mask)) == trained, talk


def test_tools_calls_and_results_may_quote_them(tmp_path, folder):
    function = {"name": "f", "arguments": {END: [f"{START}x"]}}
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    result = {"role": "tool", "content": f"It says {EOS}{END}"}
    tool = {"type": "function", "function": {"name": "f", "description": f"Not {END} or {USER}"}}
    messages = [*turns("Hi"), calling | {"content": ""}, result, turns("", "Ho")[1]]
    data = chats.write(tmp_path / "a.jsonl", [{"messages": messages, "tools": [tool]}])
    [(ids, _)], _ = chats.read(data, tokenizer=folder)
    [(meant, _)], _ = chats.read(data, tokenizer=folder, split_special_tokens=False)
    assert [it for it in ids if it in ID.values()] == [ID[START], ID[END]] * 4
    assert WHOLE.decode(ids, False) == WHOLE.decode(meant, False)


@pytest.mark.parametrize(("words", "said"), [(1, "<|endoftext|>?"), (125, "<...")])
def test_an_error_quotes_a_message_as_it_was_written(tmp_path, words, said):
    records = [{"messages": turns(it, "Ho")} for it in ("Hi", "a " * words + f"{chats.END}?")]
    check = "{{ raise_exception(messages[0].content) if '?' in messages[0].content }}"
    with pytest.raises(batchring.DataError, match=re.escape(f"a {said}")):
        chats.read(chats.write(tmp_path / "a.jsonl", records), chat_template=check + chats.TEMPLATE)


def test_the_builtin_tokenizers_eos_may_be_quoted_in_a_message(tmp_path):
    data = chats.write(tmp_path / "a.jsonl", [{"messages": turns(f"{chats.END}?", "Ho")}])
    [(ids, _)], _ = chats.read(data, chat_template=chats.TEMPLATE)
    assert ids == [*f"<user>{chats.END}?".encode(), 256, *b"\n<assistant>Ho", 256, 10]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"text": RENDERED}, f'the text starts with the control token "{START}"'),
        ({"text": f"{BOS}{USER}Hi"}, "the text starts"),
        ({"text": f"USER: Hi BOT: Ho {EOS}USER: Hi BOT: Ho {EOS}\n"}, "the text ends"),
        ({"prompt": "Hi", "completion": f"Ho{END}"}, "the text ends"),
        ({"prompt": f"Hi{USER}", "completion": "Ho"}, "the prompt ends"),
        ({"prompt": f"Hi\n{START}assistant\n", "completion": "Ho"}, "the prompt ends"),
        ({"messages": turns("Hi", f"Ho{END}")}, "message 2 ends"),
        ({"messages": turns(RENDERED, "Ho")}, "message 1 starts"),
    ],
)
def test_rendered_data_is_refused_wherever_it_is_and_never_skipped(tmp_path, folder, record, said):
    data = chats.write(tmp_path / "a.jsonl", [{"messages": turns("Hi", "Ho")}] * 1100 + [record])
    with pytest.raises(batchring.DataError, match=f"line 1101: {re.escape(said)}.*{ASKS}"):
        chats.read(data, tokenizer=folder, on_error="skip")


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_special_token_that_every_record_has_is_no_quote(tmp_path, folder, is_chat):
    texts = [f"File {n} is {FILE}a.py" for n in range(20)]
    records = [{"messages": turns("Hi", it)} if is_chat else {"text": it} for it in texts]
    data = chats.write(tmp_path / "a.jsonl", records)
    with pytest.raises(batchring.DataError, match=f'line 1: .*special token "{FILE}".*{ASKS}'):
        chats.read(data, tokenizer=folder)
    for split in True, False:
        found, _ = chats.read(data, tokenizer=folder, split_special_tokens=split)
        assert [ID[FILE] in ids for ids, _ in found] == [not split] * 20


def test_chats_that_were_rendered_after_a_preface_are_refused(tmp_path, folder):
    texts = [f"Chat {n}:\n{START}user\nHi{END}\n{START}assistant\nHo" for n in range(20)]
    with pytest.raises(batchring.DataError, match=f"line 1: like the records around it.*{ASKS}"):
        read_documents(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=folder)


def test_a_recipe_that_writes_a_control_token_needs_the_setting(tmp_path, folder):
    data = chats.write(tmp_path / "a.jsonl", [{"q": "Hi", "a": "Ho"}])
    job = {"tokenizer": folder, "template": "{{ q }}" + END + "{{ a }}"}
    with pytest.raises(batchring.SettingsError, match=f"template writes the control .*{ASKS}"):
        read_documents(data, **job)
    found = read_documents(data, **job, split_special_tokens=False)
    assert found == [document(as_tokens(f"Hi{END}Ho"))]


def test_prepare_takes_no_folder_of_another_setting_for_finished(tmp_path, folder):
    data = write_jsonl(tmp_path / "a.jsonl", [f"On {END}."])
    command = ("prepare", data, "--tokenizer", folder, "--out", tmp_path / "out")
    support.cli(*command)
    assert "other" in support.cli(*command, "--split-special-tokens=false", status=2).stderr
    assert read_documents(tmp_path / "out", tokenizer=None) == [document(as_text(f"On {END}."))]


def test_each_entry_may_have_its_own_setting(tmp_path, folder):
    texts = {"a": f"On {END}.", "b": RENDERED, "c": RENDERED}
    a, b, c = (write_jsonl(tmp_path / f"{name}.jsonl", [it]) for name, it in texts.items())
    b, c = {"path": b, "split_special_tokens": False}, {"path": c, "split_special_tokens": True}
    wanted = [as_text(texts["a"]), as_tokens(RENDERED), as_text(RENDERED)]
    assert read_documents([a, b, c], tokenizer=folder) == list(map(document, wanted))
    found = read_documents([a, b, c["path"]], tokenizer=folder, split_special_tokens=True)
    assert found == list(map(document, wanted))
    job = {"tokenizer": folder, "seq_len": 64, "micro_batch_size": 1}
    with support.open_loader(job, data=[b]) as one, support.open_loader(job, data=[b | c]) as other:
        assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("split", "is_of_entry", "replan"),
    [(False, False, False), (True, False, False), (True, True, False), (False, True, True)],
)
def test_a_run_that_stopped_at_rendered_data_goes_on_with_the_setting(
    tmp_path, folder, split, is_of_entry, replan
):
    pages = [f"#{n}# on {END}. " + "a" * 2000 for n in range(400)] + [f"#400#{END}"]
    data = write_jsonl(tmp_path / "a.jsonl", pages)
    job = {"data": data, "tokenizer": folder, "seq_len": 8192, "micro_batch_size": 1}
    job |= {"shuffle": False, "shuffle_tokens": 50_000, "tail": "pad"}

    def numbers(batch):
        return map(int, re.findall(r"#(\d+)#", WHOLE.decode(batch["input_ids"][0].tolist())))

    with support.open_loader(job) as loader:
        seen, state = {*numbers(next(loader)), *numbers(next(loader))}, loader.state_dict()
        with pytest.raises(batchring.DataError, match=ASKS):
            list(loader)
    setting = {"split_special_tokens": split}
    job |= {"data": [{"path": data, **setting}]} if is_of_entry else setting
    job |= {"seq_len": 4096} if replan else {}
    with support.open_loader(job) as loaded:
        loaded.load_state_dict(state, replan=replan)
    with support.open_loader(job, state=state, replan=replan) as loader:
        assert loader.state_dict() == loaded.state_dict()
        # The quotes have other lengths as tokens, so then the window starts again.
        assert (loader.stats()["repeated_on_resume"]["rows"] == 0) == split
        state = loader.state_dict()
        seen |= {number for batch in loader for number in numbers(batch)}
    assert seen == set(range(401))
    with pytest.raises(batchring.StateError, match=f"split_special_tokens was {split}".lower()):
        support.open_loader(job, data=data, split_special_tokens=None, state=state)


@pytest.mark.network
@pytest.mark.parametrize("name", ["google-t5/t5-small", "FacebookAI/roberta-base", chats.SMOLLM2])
def test_real_tokenizers_make_no_control_token_of_a_page(tmp_path, name):
    tokenizer = Tokenizer.from_file(str(support.hub_folder(name) / "tokenizer.json"))
    special = {at: it.content for at, it in tokenizer.get_added_tokens_decoder().items()}
    special.pop(tokenizer.token_to_id("<unk>"), None)
    pages = [f"The token {it} is one, as is x{it}x." for it in special.values()]
    found = read_documents(write_jsonl(tmp_path / "a.jsonl", pages), tokenizer=name)
    tokenizer.encode_special_tokens = True
    for page, ids in zip(pages, found, strict=True):
        assert not special.keys() & set(ids[1:-1]), page
        # T5's model has its special tokens as pieces, so Python's library cannot split them.
        if "t5" not in name:
            assert ids[:-1] == tokenizer.encode(page).ids[: len(ids) - 1]

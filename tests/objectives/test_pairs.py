"""`objective="pairs"`, against the ids and boundaries that TRL's own preparation gives."""

import json
import random
import types
from collections import Counter

import chats
import datasets
import numpy as np
import pytest
import support
import transformers
import trl
from records import tables

import batchring

FIELDS = ["input_ids", "labels", "cu_seqlens", "attention_mask"]
BYTES = {"tokenizer": "builtin", "chat_template": chats.TEMPLATE}
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds", "parameters": {}}}


def job_of(data, **settings):
    job = {"data": data, "objective": "pairs", "seq_len": 4096, "micro_batch_size": 2}
    return job | BYTES | {"fields": FIELDS} | settings


def pairs_in(batch):
    """For each pair, each side's ids and the number of them that get no loss."""
    ids, labels, bounds = batch["input_ids"].ravel(), batch["labels"].ravel(), batch["cu_seqlens"]
    pairs = batch["pairs"][batch["pairs"][:, 0] >= 0]
    assert batch["pairs"].dtype == np.int32
    assert np.diff(bounds)[pairs].sum() == batch.num_tokens
    for pair in pairs:
        sides = [slice(bounds[it], bounds[it + 1]) for it in pair]
        assert len({it.start // batch["input_ids"].shape[1] for it in sides}) == 1
        prompts = [int((labels[it] < 0).sum()) for it in sides]
        for side, prompt in zip(sides, prompts, strict=True):
            assert (labels[side][prompt:] == ids[side][prompt:]).all()
        yield tuple((tuple(ids[it].tolist()), n) for it, n in zip(sides, prompts, strict=True))


def read(data, **settings):
    with batchring.Loader(**job_of(data, packing="pad", shuffle=False) | settings) as loader:
        return [pair for batch in loader for pair in pairs_in(batch)]


def shown(data, **settings):
    """Each side's text, with a bar where its targets start."""
    decode = lambda ids: chats.decode_builtin(ids).replace(chats.END, "$")  # noqa: E731
    side = lambda ids, prompt: f"{decode(ids[:prompt])}|{decode(ids[prompt:])}"  # noqa: E731
    return [tuple(side(*it) for it in pair) for pair in read(data, **settings)]


def by_trl(records, tokenizer):
    data = datasets.Dataset.from_list(records)
    config = types.SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer = types.SimpleNamespace(_tokenizer=tokenizer)
    for it in trl.DPOTrainer._prepare_dataset(trainer, data, tokenizer, config, ""):
        prompt = it["prompt_ids"]
        yield tuple(
            ((*prompt, *it[key]), len(prompt) or 1) for key in ("chosen_ids", "rejected_ids")
        )


def random_text(rng):
    words = ["the", "them", "sea", "é", "ê", "你好", "12", "3", " ", " ", " ", "\n", ":", "."]
    return "A" + "".join(rng.choices(words, k=rng.randint(0, 6)))


def random_records(rng, are_messages, has_prompt, count=25):
    for _ in range(count):
        if are_messages:
            before = [random_text(rng) for _ in range(rng.choice([1, 1, 3]))]
            prompt = chats.turns(*before, system=rng.choice([None, "Be brief"]))
            sides = [
                chats.turns(*(random_text(rng) for _ in range(rng.choice([2, 2, 4]))))[1:]
                for _ in "cr"
            ]
        else:
            prompt, sides = random_text(rng), [random_text(rng)[rng.randint(0, 1) :] for _ in "cr"]
        if has_prompt:
            yield {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}
        else:
            yield {"chosen": prompt + sides[0], "rejected": prompt + sides[1]}


@pytest.mark.network
@pytest.mark.parametrize("has_prompt", [True, False])
@pytest.mark.parametrize("are_messages", [True, False])
def test_each_of_trls_forms_gives_its_ids_and_boundary(tmp_path, are_messages, has_prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(support.hub_folder(chats.SMOLLM2))
    records = list(random_records(random.Random(0), are_messages, has_prompt, 60))
    if not are_messages:
        records[0]["chosen"] += "<|im_end|>"
    expected = list(by_trl(records, tokenizer))
    for kind in ["jsonl", "parquet"]:
        data = tables.write(tmp_path, kind, records)
        assert read(data, tokenizer=tokenizer, chat_template=None) == expected


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "gptoss", "deepseekv3"])
def test_real_templates_give_trls_ids_and_boundary(tmp_path, name):
    """Some write the prompt otherwise when it stands alone."""
    template = chats.SOURCES[name].replace('strftime_now("%Y-%m-%d")', '"today"')
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    core = chats.tokenizer_of_markers()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **tokens)
    records = list(random_records(random.Random(1), True, True, 8))
    for record in records if name == "qwen3" else []:
        record |= {"tools": json.dumps([TOOL]), "chat_template_kwargs": {"enable_thinking": False}}
    data = chats.write(tmp_path / "data.jsonl", records)
    assert read(data, tokenizer=tokenizer, chat_template=None) == list(by_trl(records, tokenizer))


ASKED = chats.turns("q")
YES, NO = (chats.turns("q", it) for it in ("yes", "no"))
AS_CHAT = "<user>q$\n<assistant>|yes$\n", "<user>q$\n<assistant>|no$\n"
AS_TEXT = "q|yes$", "q|no$"
SIDES = {"chosen": "yes", "rejected": "no"}
FIELDS_AS_SIDES = {"chosen": "{{ a if won else b }}", "rejected": "{{ b if won else a }}"}
JUDGED = {"ask": "q", "a": "no", "b": "yes", "won": False}


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"prompt": "q", **SIDES, "text": "other", "score_chosen": 5}, {}, AS_TEXT),
        ({"prompt": "q", "chosen": YES, "rejected": NO, "messages": YES}, {}, AS_CHAT),
        ({"prompt": ASKED, "chosen": YES, "rejected": NO}, {}, AS_CHAT),
        ({"prompt": "q", "chosen": YES[1:], "rejected": NO[1:]}, {}, AS_CHAT),
        ({"messages": YES, **SIDES}, {}, AS_CHAT),
        ({"system": "", "prompt": "q", **SIDES}, {}, AS_CHAT),
        ({"system": "", "question": "q", **SIDES}, {}, AS_CHAT),
        ({"instruction": "q", "input": "", **SIDES}, {}, AS_CHAT),
        (
            {"conversations": [{"from": "human", "value": "q"}]}
            | {key: {"from": "gpt", "value": it} for key, it in SIDES.items()},
            {},
            AS_CHAT,
        ),
        ({"system": "s", "prompt": "q", **SIDES}, {}, tuple("<system>s$\n" + it for it in AS_CHAT)),
        (
            {"chosen": YES, "rejected": chats.turns("q", "")},
            {},
            (AS_CHAT[0], AS_CHAT[1].replace("no", "")),
        ),
        ({"chosen": "ab ", "rejected": "cd"}, {}, ("a|b $", "c|d$")),
        ({"ask": "q", **SIDES}, {"prompt_key": "ask"}, AS_TEXT),
        (JUDGED, {"template": {"prompt": "{{ ask }}", **FIELDS_AS_SIDES}}, AS_TEXT),
        (JUDGED, {"template": {"prompt": chats.turns("{{ ask }}"), **FIELDS_AS_SIDES}}, AS_CHAT),
    ],
)
def test_other_spellings_give_what_they_mean(tmp_path, record, settings, expected):
    for kind in ["jsonl", "arrow", "csv"]:
        assert shown(tables.write(tmp_path, kind, [record]), **settings) == [expected]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"prompt": "q", "chosen": "yes", "rejected": None}, '"rejected" is null'),
        ({"text": "plain"}, '"chosen" with "rejected"'),
        ({"chosen": YES[1:], "rejected": NO[1:]}, "no prompt"),
        ({"prompt": ASKED, "chosen": YES[1:], "rejected": []}, "no messages"),
        ({"prompt": ASKED, "chosen": YES[1:], "rejected": NO}, "the same prompt"),
        ({"prompt": "another", "chosen": YES, "rejected": NO}, '"prompt" would not be part'),
        ({"prompt": "q", "context": "Some more", **SIDES}, '"context" would not be part'),
        ({"chosen": YES, "rejected": [*ASKED, NO[1] | {"weight": 0.5}]}, "has a weight"),
        ({"chosen": YES, "rejected": [*ASKED, NO[1] | {"thinking": "Hm"}]}, "reasoning"),
        ({"prompt": "", "chosen": "yes", "rejected": ""}, "no tokens"),
    ],
)
def test_a_record_that_is_no_whole_pair_is_bad(tmp_path, record, said):
    data = chats.write(tmp_path / "data.jsonl", [{"chosen": YES, "rejected": NO}, record])
    with pytest.raises(batchring.DataError, match=f"line 2: .*{said}"):
        read(data)
    assert shown(data, on_error="skip") == [AS_CHAT]


def numbered(path, count, first=0, longest=9):
    """Writes pairs whose prompts are their numbers, and returns those as `pairs_in` gives them."""
    rng, records, pairs = random.Random(first), [], []
    for n in range(first, first + count):
        sides = [it * rng.randint(0, longest) for it in "cr"]
        records.append({"prompt": f"{n}:", "chosen": sides[0], "rejected": sides[1], "n": n})
        pairs.append(tuple(((*f"{n}:{it}".encode(), 256), len(f"{n}:")) for it in sides))
    return chats.write(path, records), pairs


def number_of(pair):
    return int(bytes(pair[0][0][: pair[0][1] - 1]))


def test_every_world_size_gets_the_same_pairs_and_counts_them(tmp_path):
    data, expected = numbered(tmp_path / "data.jsonl", 60)
    job = job_of(
        data, seq_len=40, global_batch_size=12, carry="n", fields=[*FIELDS, "document_ids"]
    )
    runs = []
    for world_size, own in [(1, {}), (3, {"max_segments": 21}), (2, {"cache": tmp_path / "cache"})]:
        steps, batches = {}, []
        for rank in range(world_size):
            batches += batchring.Loader(**job | own, rank=rank, world_size=world_size)
        for batch in batches:
            pairs = list(pairs_in(batch))
            steps.setdefault(batch.step, Counter()).update(pairs)
            assert len(batch["pairs"]) == (10 if "max_segments" in own else len(pairs))
            sides = batch["pairs"][: len(pairs)]
            assert batch["n"][sides].tolist() == [[number_of(it)] * 2 for it in pairs]
            assert np.equal(*batch["document_ids"][sides.T]).all()
        for batch in batches:
            assert batch.step_pairs == steps[batch.step].total()
            targets = (len(ids) - prompt for it in steps[batch.step] for ids, prompt in it)
            assert batch.step_targets == batch.step_weight == sum(targets)
        assert any(it.num_rows == 0 for it in batches)
        runs.append(steps)
    assert runs[0] == runs[1] == runs[2] and sum(runs[0].values(), Counter()) == Counter(expected)


def test_a_long_pair_stops_the_job_unless_it_may_be_dropped_or_cut(tmp_path):
    sides = [("q", "abc", "d"), ("q", "a" * 20, "d"), ("q", "a" * 9, "d" * 20), ("q" * 6, "a", "")]
    records = [dict(zip(["prompt", "chosen", "rejected"], it, strict=True)) for it in sides]
    data = chats.write(tmp_path / "data.jsonl", records)
    with pytest.raises(batchring.DataError, match=r"3 would not fit.*line 2.*seq_len=33 "):
        read(data, seq_len=12)
    assert shown(data, seq_len=12, overflow="drop") == [("q|abc$", "q|d$")]
    cut = [("q|abc$", "q|d$"), ("q|aaaaaaaa", "q|d$"), ("q|aaaaa", "q|ddddd")]
    assert shown(data, seq_len=12, overflow="truncate") == cut
    flags = ["--tokenizer=builtin", "--objective=pairs", "--seq-len=12", "--overflow=truncate"]
    report = support.cli("inspect", data, *flags, "--json").stdout
    assert '"trained_tokens":26' in report.replace(" ", "") and "concat" not in report


def test_what_cannot_go_with_pairs_is_refused(tmp_path):
    data, _ = numbered(tmp_path / "data.jsonl", 3)
    for name, value in [
        ("packing", "concat"),
        ("packing", "crop"),
        ("overflow", "split"),
        ("overlap", 1),
        ("fim_rate", 0.5),
        ("train_on", "last"),
        ("loss_weight", "n"),
        ("loss_per", "document"),
        ("text_key", "chosen"),
        ("template", "{{ chosen }}"),
        ("tokenizer", None),
        ("stream_version", 1),
    ]:
        with pytest.raises(batchring.SettingsError, match=f'"pairs" .*{name}'):
            read(data, **{name: value})
    for settings in {"fields": ["pairs"]}, {"template": {"prompt": "", **FIELDS_AS_SIDES}}:
        with pytest.raises(batchring.SettingsError, match='needs objective "pairs"'):
            read(data, objective="next-token", **settings)

    flags = [data, "--tokenizer=builtin", "--out", tmp_path / "prepared"]
    assert "no sides" in support.cli("prepare", *flags, "--objective=pairs", status=2).stderr
    text = support.write_jsonl(tmp_path / "text.jsonl", ["plain"])
    support.cli("prepare", text, *flags[1:])
    (tmp_path / "a.txt").write_text("plain")
    for other, said in (tmp_path / "prepared", "no sides"), (tmp_path / "a.txt", "only a text"):
        with pytest.raises(batchring.DataError, match=said):
            read(other, on_error="skip")

    state = batchring.Loader(**job_of(data, objective="next-token")).state_dict()
    with pytest.raises(batchring.StateError, match="objective was next-token and is pairs"):
        batchring.Loader(**job_of(data), state=state, replan=True)


def test_both_sides_and_all_pairs_of_a_prompt_are_held_out_together(tmp_path):
    records = [{"prompt": f"{n % 10}:", "chosen": f"c{n}", "rejected": "r"} for n in range(40)]
    data = chats.write(tmp_path / "data.jsonl", records)
    splits = [read(data, holdout=0.5, split=it) for it in ("train", "validation")]
    prompts = [set(map(number_of, it)) for it in splits]
    assert all(prompts) and not prompts[0] & prompts[1] and sum(map(len, splits)) == 40


def test_the_commands_and_an_attached_reader_show_both_sides(tmp_path, spawn):
    data = chats.write(tmp_path / "data.jsonl", [{"prompt": "q", **SIDES}])
    flags = [data, "--tokenizer=builtin", "--objective=pairs", "--seq-len=16"]
    preview = support.cli("preview", *flags, "--step=0", "--micro-batch-size=1").stdout
    assert "line 1: chosen\n    text ‹q›yes" in preview and "line 1: rejected\n" in preview
    traced = json.loads(support.cli("trace", *flags, "--micro-batch-size=1", "--json").stdout)
    assert [(it["column"], it["length"]) for it in traced["segments"]] == [(0, 5), (5, 4)]

    spawn(support.EXECUTABLE, "serve", *flags, "--socket", tmp_path / "socket")
    support.wait_until((tmp_path / "socket").exists)
    [batch] = batchring.Loader.attach(tmp_path / "socket", micro_batch_size=1, device="cpu")
    assert batch["pairs"].tolist() == [[0, 1]] and "labels" not in batch.for_transformers()
    with pytest.raises(batchring.SettingsError, match="rejected"):
        batch.for_megatron()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(2))
def test_a_chain_of_replans_gives_every_pair_once(tmp_path, seed):
    rng = random.Random(seed)
    sources = dict(numbered(tmp_path / f"{at}.jsonl", 400, 1000 * at) for at in (1, 2))
    fixed = {"seed": seed, "micro_batch_size": 1, "global_batch_size": 6, "workers": 1}

    def run(job, state, steps, world_size, replan=True):
        pairs = []
        for rank in range(world_size):
            own = {"rank": rank, "world_size": world_size, "state": state, "replan": replan}
            with batchring.Loader(**job_of(**job | fixed | own)) as loader:
                for _, batch in zip(range(steps * 6 // world_size), loader, strict=False):
                    pairs += pairs_in(batch)
                after = loader.state_dict()
        return pairs, after

    delivered, state = [], None
    for _ in range(6):
        if is_replan := not state or rng.random() < 0.7:
            paths = rng.sample(list(sources), rng.randint(1, 2))
            job = {"data": [{"path": it, "weight": rng.choice([0.3, 2])} for it in paths]}
            job |= {"seq_len": rng.choice([20, 32, 70]), "overflow": "truncate", "repeat": True}
            job |= {"packing": rng.choice(["best-fit", "pad"])}
            job |= {"shuffle_tokens": rng.choice([64, 900])}
        steps, world_size = rng.randint(1, 3), rng.randint(1, 3)
        pairs, after = run(job, state, steps, world_size, is_replan)
        assert is_replan or sorted(run(job, state, steps, 1, False)[0]) == sorted(pairs)
        delivered, state = delivered + pairs, after
    for path in sources:
        delivered += run({"data": path, "seq_len": 32}, state, 1000, 1)[0]
    whole = [pair for pairs in sources.values() for pair in pairs]
    for found, expected in zip(sorted(delivered, key=number_of), whole, strict=True):
        lengths = [len(ids) for ids, _ in found]
        assert found == tuple((it[0][:n], it[1]) for it, n in zip(expected, lengths, strict=True))
        assert found == expected or sum(lengths) == 20

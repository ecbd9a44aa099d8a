"""Each trainer's example, killed and resumed, against a straight run."""

import itertools
import re
import runpy

import accelerate
import models
import pytest
import runs
import support
import transformers
from launching import EXAMPLES, write_passages
from numbered_chats import TEMPLATE, write_chats, write_pairs
from stream import characters

import batchring

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chats(tmp_path_factory, numbers):
    """The arguments for conversations and a model. Dropout makes the random state matter."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(numbers, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    models.tiny("llama", attention_dropout=0.1).save_pretrained(folder)
    data = write_chats(folder / "data.jsonl", 12)
    return [data, "--eval-data", data, "--model", folder, "--seq-len", 32]


def test_the_trainer(tmp_path, chats):
    arguments = [*chats, "--epochs", 3, "--learning-rate", 0.01, "--loss-per", "document"]
    arguments += ["--loss-weight", "messages[0].content | length"]
    runs.Example("fine_tune.py", tmp_path).assert_resumes(arguments, resume=["--resume"])


def test_trl_with_lora_on_two_processes(tmp_path, chats):
    runs.Example("trl_sft.py", tmp_path).assert_resumes([*chats, "--steps", 10], 2, ["--resume"])


def test_dpo_on_two_processes_trains_as_on_one(tmp_path, numbers):
    """The ranks have different numbers of pairs, and one gets filler at each epoch's end."""
    write_pairs(data := tmp_path / "pairs.jsonl", 9)
    models.tiny("llama").save_pretrained(model := tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(numbers, chat_template=TEMPLATE).save_pretrained(
        model
    )
    arguments = [data, "--model", model, "--seq-len", 44, "--steps", 10, "--learning-rate", 0.01]
    example = runs.Example("trl_dpo.py", tmp_path)
    losses = example.assert_resumes(arguments, 2, ["--resume"])
    assert example.run("alone", arguments) == pytest.approx(losses, rel=2e-3)
    assert losses[-1] < 0.8 * losses[0]


def test_accelerate_on_two_processes_trains_as_on_one(tmp_path):
    example = runs.Example("accelerate_train.py", tmp_path)
    arguments = [write_passages(tmp_path), "--steps", 12]
    losses = example.assert_resumes(arguments, processes=2)
    assert example.run("alone", arguments) == pytest.approx(losses, rel=1e-4)
    assert losses[-1] < 0.8 * losses[0]


def test_lightning_on_two_processes_trains_and_validates_as_on_one(tmp_path):
    def validations():
        return list(map(float, re.findall(r"held out: (\S+)", (tmp_path / "log").read_text())))

    example, data = runs.Example("lightning_train.py", tmp_path), write_passages(tmp_path)
    arguments = [data, "--eval-data", data, "--steps", 12]
    losses, resumed = example.assert_resumes(arguments, processes=2), validations()
    assert example.run("alone", arguments) == pytest.approx(losses, rel=1e-4)
    assert len(resumed) > 1 and validations()[-len(resumed) :] == pytest.approx(resumed, rel=1e-4)
    assert losses[-1] < 0.8 * losses[0]


def test_annealing_goes_on_with_longer_rows_and_learns_the_new_source(
    tmp_path, capsys, monkeypatch
):
    sums = (f"{n} + {n} = {2 * n}. " * 3 for n in range(500))
    data = [write_passages(tmp_path), support.write_jsonl(tmp_path / "sums.jsonl", sums)]
    flags = ["--steps=12", "--anneal-steps=12", "--device=cpu"]
    monkeypatch.setattr("sys.argv", ["anneal.py", *map(str, data), *flags])
    runpy.run_path(str(EXAMPLES / "anneal.py"), run_name="__main__")
    printed = capsys.readouterr().out
    steps = re.findall(r"step (\d+): rows of (\d+)", printed)
    assert steps == [(str(step), "64" if step < 12 else "256") for step in range(24)]
    before, after = (
        list(map(float, re.findall(r"quality loss (\S+)", half)))
        for half in printed.split("step 12")
    )
    assert after[-1] < 0.9 * min(before)


def test_filling_in_the_middle(tmp_path):
    example = runs.Example("fill_in_the_middle.py", tmp_path)
    losses = example.assert_resumes([write_passages(tmp_path), "--steps", 12])
    assert losses[-1] < 0.8 * losses[0]


def test_a_masked_model(tmp_path):
    tokenizer = characters.write_tokenizer(tmp_path / "tokenizer", 200)
    arguments = [write_passages(tmp_path), "--tokenizer", tokenizer, "--steps", 12]
    example = runs.Example("masked_model.py", tmp_path)
    losses = example.assert_resumes(arguments, resume=["--resume"])
    assert losses[-1] < 0.8 * losses[0]


def test_a_nanochat_loop_that_reads_ahead_loses_no_batch(tmp_path):
    example = runs.Example("nanochat_loop.py", tmp_path)
    losses = example.assert_resumes([write_passages(tmp_path), "--steps", 12, "--vocab-size", 257])
    assert losses[-1] < 0.8 * losses[0]


def test_accelerate_leaves_a_loader_unsharded(numbered):
    loader = batchring.Loader(**numbered([5, 6])[0])
    assert accelerate.Accelerator(cpu=True).prepare(loader) is loader


def test_jax_compiles_once(tmp_path):
    example, data = runs.Example("jax_train.py", tmp_path), write_passages(tmp_path)
    losses = example.assert_resumes([data, "--steps", 12])
    assert losses[-1] < 0.95 * losses[0]
    assert (tmp_path / "log").read_text().count("compiling") == 1

    # Without max_segments these batches would differ in shape.
    loader = batchring.Loader(
        data, tokenizer="builtin", seq_len=128, micro_batch_size=8, repeat=True
    )
    assert len({len(batch["cu_seqlens"]) for batch in itertools.islice(loader, 6, 12)}) > 1

"""The example's data module under litgpt's own `pretrain` command, on the CPU.

test_libraries.py runs this file.
"""

import itertools
import os
import signal
import sys

import runs
import support
import torch
from launching import EXAMPLES

sys.path.append(str(EXAMPLES))

import litgpt.__main__
import litgpt.pretrain

import batchring

STEPS, ROWS, WIDTH = 7, 2, 16
MODEL = {"block_size": WIDTH, "n_layer": 1, "n_head": 2, "n_embd": 8}


def pretrain(job, out, steps, kill_at=None):
    """Notes each trained batch's inputs and targets in `out`."""
    loss_of, forward = litgpt.pretrain.chunked_cross_entropy, litgpt.GPT.forward
    inputs, numbers = [], itertools.count(1)

    def note_inputs(model, ids):
        inputs[:] = [ids]
        return forward(model, ids)

    def note(logits, targets, **options):
        if logits.requires_grad and not logits.is_meta:
            if next(numbers) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            with open(out / "trained", "a") as file:
                print([inputs[0].tolist(), targets.tolist()], file=file)
        return loss_of(logits, targets, **options)

    litgpt.pretrain.chunked_cross_entropy, litgpt.GPT.forward = note, note_inputs
    options = {
        **{f"model_config.{name}": it for name, it in MODEL.items()},
        **{"model_config.padded_vocab_size": support.VOCAB_SIZE},
        **{"data": "litgpt_data.Job", "data.path": job, "out_dir": out, "resume": "auto"},
        **{"train.micro_batch_size": ROWS, "train.global_batch_size": ROWS},
        **{"train.max_tokens": steps * ROWS * WIDTH, "train.save_interval": 2},
        **{"eval.max_iters": 1, "eval.interval": 3, "logger_name": "csv", "precision": "32-true"},
    }
    sys.argv = ["litgpt", "pretrain", "tiny", *(f"--{name}={it}" for name, it in options.items())]
    # litgpt always compiles its model, which would take far longer than the runs.
    torch.compile = lambda model: model
    litgpt.__main__.main()


def run(*arguments):
    (process := runs.OWN_FORKS.Process(target=pretrain, args=arguments)).start()
    process.join()
    return process.exitcode


def test_it_resumes_after_a_kill_and_after_its_end(tmp_path, numbers):
    support.write_numbered(tmp_path / "data.jsonl", support.random_lengths(0, 30, 14))
    job = tmp_path / "job.toml"
    job.write_text(f'data = "data.jsonl"\nholdout = 0.2\ntokenizer = "{numbers}"\n')
    form = {"packing": "concat", "seq_len": WIDTH + 1, "micro_batch_size": ROWS, "repeat": True}
    batches = itertools.islice(batchring.Loader.from_job(job, **form), STEPS)
    pairs = ((it["input_ids"][:, :-1], it["labels"][:, 1:]) for it in batches)
    expected = [str([inputs.tolist(), targets.tolist()]) for inputs, targets in pairs]

    assert run(job, tmp_path, STEPS, 4) == -signal.SIGKILL
    assert run(job, tmp_path, STEPS) == 0
    assert (tmp_path / "trained").read_text().splitlines() == expected[:3] + expected[2:]
    # litgpt has taken one batch more by the time of its last checkpoint.
    last = torch.load(tmp_path / "final/lit_model.pth", weights_only=False)["train_dataloader"]
    assert last["step"] == STEPS

"""The guides' code runs as written, and prints what they show; `pages.py` has the rules.

The README and every page in docs/guides are run in a scratch folder that has the checkout's
`examples`. A page that needs more has a function in `SET_UP`, which gets that folder and the one
that is served on loopback as the hub and the buckets. For batchring and for transformers, a hub
name that exists as a path is a path. So models and tokenizers are folders under their hub names.
The Python of the guides that train a model is then run again, on two ranks.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
import zstandard
from remote import corpora, servers
from trainers.launching import ON_CPU, TORCHRUN, free_port, launch

pytestmark = [pytest.mark.network, pytest.mark.slow]

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs/guides").glob("*.md"))]
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = ("pre-train", "fine-tune")
WEIGHTS = shutil.ignore_patterns("*.safetensors")


def write_remote_corpora(folder, served):
    lines = (folder / "examples/stories.jsonl").read_text().splitlines()
    texts = [f"{n}. {json.loads(line)['text']}" for n in range(20) for line in lines]
    data_set = served / "HuggingFaceFW/fineweb-edu"
    card = "---\nconfigs: [{config_name: sample-10BT, data_files: sample/10BT/*}]\n---\n"
    corpora.write(data_set / "README.md", card.encode())
    table = pa.table({"text": texts, "score": [2.5, 3.5] * (len(texts) // 2)})
    pq.write_table(table, corpora.write(data_set / "sample/10BT/000_00000.parquet", b""))
    corpora.write(served / "my-bucket/corpus/0.jsonl.zst", zstandard.compress(corpora.jsonl(texts)))


def write_tiny_chat_model(folder, served):
    """SmolLM2's tokenizer and template, with random weights that are quick to train."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.LlamaConfig.from_pretrained(folder / SMOLLM2, **sizes, **heads)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / SMOLLM2)


SET_UP = {"pre-train": write_remote_corpora, "fine-tune": write_tiny_chat_model}
SET_UP["pairs"] = write_tiny_chat_model


@pytest.fixture
def server(tmp_path):
    server = servers.Server(tmp_path / "served")
    yield server
    server.close()


def environment(server, home):
    return servers.environment(server.url, home) | {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "CUDA_VISIBLE_DEVICES": "-1",
        "OMP_NUM_THREADS": 1,
        # torchrun reads its flags from these too.
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": free_port(),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_as_written(page, tmp_path, server):
    folder = tmp_path / "checkout"
    shutil.copytree(support.ROOT / "examples", folder / "examples")
    for name in (GPT2, SMOLLM2, "answerdotai/ModernBERT-base"):
        if name in page.read_text():
            shutil.copytree(support.hub_folder(name), folder / name, ignore=WEIGHTS)
    if page.stem in SET_UP:
        SET_UP[page.stem](folder, server.folder)
    runner = Path(__file__).with_name("pages.py")
    env = environment(server, tmp_path)
    alone = support.run(sys.executable, runner, page, cwd=folder, env=env).stdout
    if page.stem in TRAINING:
        command = [*TORCHRUN, *launch(free_port(), processes=2), runner, page, "--python-only"]
        # Without a GPU, accelerate starts a process group only if it is told to.
        env |= ON_CPU | {"ACCELERATE_USE_CPU": "true"}
        losses = validation_losses(support.run(*command, cwd=folder, env=env).stdout)
        assert losses == pytest.approx(validation_losses(alone) * 2, abs=2e-4)
        assert len(losses) == 2 * page.read_text().count("validation loss")


def validation_losses(printed):
    return [float(it) for it in re.findall(r"validation loss (\S+)", printed)]

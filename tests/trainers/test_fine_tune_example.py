"""The fine-tuning example, on the real model."""

import json
import shutil
import sys

import pytest
import support
from launching import ON_CPU

pytestmark = [pytest.mark.network, pytest.mark.slow]

EXAMPLES = support.ROOT / "examples"


def test_smollm2_learns_from_conversations(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join((EXAMPLES / "conversations.jsonl").read_text().splitlines(True)[:2]))
    options = ["--out", tmp_path / "tuned", "--seq-len", 96, "--epochs", 3]
    command = [sys.executable, EXAMPLES / "fine_tune.py", data, *options]
    assert "isolated" in support.run(*command, env=ON_CPU).stdout
    state = json.loads((tmp_path / "tuned" / "checkpoint-3" / "trainer_state.json").read_text())
    # The checkpoint is 1.6 GB, and pytest keeps the folders of several runs.
    shutil.rmtree(tmp_path / "tuned")
    first, second, third = (entry["loss"] for entry in state["log_history"])
    assert third < second < first and third < 0.6 * first

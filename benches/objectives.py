"""Each objective beside next-token training on the same text and tokenizer.

A rate is the tokens delivered in a second of the daemon's CPU time, over one epoch. The contenders
take turns within one run, so other work on the machine matters little.
"""

import statistics
import sys
import warnings
from pathlib import Path
from typing import Any

import common

GOAL = 0.7
# It has StarCoder's stages, and tokens to spare for the markers.
CODE = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MARKERS = {"fim_tokens": ["<jupyter_start>", "<jupyter_text>", "<jupyter_code>"]}
BERT, MASKED = {"tokenizer": "google-bert/bert-base-uncased"}, {"objective": "masked"}
# Each has the settings of both sides, and then those of the objective.
CONTENDERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fim_rate=0.5": (CODE, MARKERS | {"fim_rate": 0.5}),
    "fim_rate=1": (CODE, MARKERS | {"fim_rate": 1}),
    "masked, ModernBERT": ({"tokenizer": "answerdotai/ModernBERT-base"}, MASKED),
    "masked, BERT": (BERT | {"eos": "[SEP]"}, MASKED | {"eos": "auto"}),
}


def tokens_a_second(data: Path, settings: dict[str, Any]) -> float:
    loader = common.open_loader(data, **settings)
    daemon = common.daemon_of(loader)
    before = common.cpu_seconds(daemon)
    tokens = sum(batch.num_tokens for batch in loader)
    seconds = common.cpu_seconds(daemon) - before
    common.stop_daemon(loader)
    return tokens / seconds


def main() -> bool:
    options = common.arguments(common.parser(__doc__))
    warnings.filterwarnings("ignore", "the trainer waited")
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB of text")
    verdicts = []
    for name, (shared, own) in CONTENDERS.items():
        rounds = [
            [tokens_a_second(options.corpus, it) / 1e6 for it in (shared, shared | own)]
            for _ in range(options.rounds)
        ]
        plain, changed = map(common.spread, zip(*rounds, strict=True))
        print(f"{name}: {changed} M tokens a CPU second, and {plain} for the next token")
        ratios = [after / before for before, after in rounds]
        is_met = statistics.median(ratios) >= GOAL
        verdicts.append(common.verdict("ratio", common.spread(ratios), str(GOAL), is_met))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())

"""Each objective beside next-token training on the same text and tokenizer.

A rate is the tokens delivered in a second of the daemon's CPU time, over one epoch. The contenders
take turns within one run, so other work on the machine matters little.
"""

import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import common
import pairs

GOAL, PAIRS = 0.7, 30_000
# It has StarCoder's stages, and tokens to spare for the markers.
CODE = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MARKERS = {"fim_tokens": ["<jupyter_start>", "<jupyter_text>", "<jupyter_code>"]}
BERT, MASKED = {"tokenizer": "google-bert/bert-base-uncased"}, {"objective": "masked"}
# Each has the settings of both sides, and then those of the objective.
CONTENDERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fim_rate=0.5": (CODE, MARKERS | {"fim_rate": 0.5}),
    "fim_rate=1": (CODE, MARKERS | {"fim_rate": 1}),
    "loss_weight": (CODE, {"loss_weight": "text | length / 1000", "loss_per": "document"}),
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


def jobs_of_pairs(corpus: Path, folder: Path) -> dict[str, list[tuple[Path, dict[str, Any]]]]:
    """Next-token training gets each side, with its prompt, as a record of its own."""
    chats: list[Any] = pairs.make_pairs(corpus, PAIRS)
    texts: list[Any] = [{key: turns[0]["content"] for key, turns in it.items()} for it in chats]
    shared, jobs = CODE | {"seq_len": 8192, "split_special_tokens": True}, {}
    # A cut may leave an answer blank.
    shared |= {"ignore_fields": "answer"}
    for key, records in ("messages", chats), ("text", texts):
        sides = [
            {key: it["prompt"] + it[side]} for it in records for side in ("chosen", "rejected")
        ]
        plain = pairs.write_pairs(sides, folder / f"{key}.jsonl")
        paired = pairs.write_pairs(records, folder / f"pairs-{key}.jsonl")
        jobs[f"pairs of {key}"] = [(plain, shared), (paired, shared | {"objective": "pairs"})]
    return jobs


def compare(name: str, jobs: list[tuple[Path, dict[str, Any]]], rounds: int) -> bool:
    rates = [[tokens_a_second(*job) / 1e6 for job in jobs] for _ in range(rounds)]
    plain, changed = map(common.spread, zip(*rates, strict=True))
    print(f"{name}: {changed} M tokens a CPU second, and {plain} for the next token")
    ratios = [after / before for before, after in rates]
    return common.verdict(
        "ratio", common.spread(ratios), str(GOAL), statistics.median(ratios) >= GOAL
    )


def main() -> bool:
    parser = common.parser(__doc__)
    parser.add_argument("--only", default="", help="a word in the names of the contenders to run")
    options = common.arguments(parser)
    warnings.filterwarnings("ignore", "the trainer waited")
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB of text")
    jobs = {
        name: [(options.corpus, shared), (options.corpus, shared | own)]
        for name, (shared, own) in CONTENDERS.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        jobs |= jobs_of_pairs(options.corpus, Path(scratch))
        chosen = [name for name in jobs if options.only in name]
        verdicts = [compare(name, jobs[name], options.rounds) for name in chosen]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())

"""Other tokenizers, records and rows beside the main job, in bytes of text a second.

Every job reads the same text, cut up as its shape needs, and its time includes its start. The
share by the daemon's CPU time stands beside it, as other work on the machine changes that little.
"""

import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np
from common import spread
from vocabularies import packaged, settings_of


class Records(NamedTuple):
    characters: int
    make: Callable[[str], dict[str, Any]]


class Shape(NamedTuple):
    goal: float
    tokenizer: str = "GPT-2"
    records: Records | None = None
    settings: dict[str, Any] | None = None


def parts(text: str, count: int) -> list[str]:
    return [text[len(text) * at // count : len(text) * (at + 1) // count] for at in range(count)]


def chat(text: str) -> dict[str, Any]:
    turns = zip(["user", "assistant"] * 2, parts(text, 4), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


SHORT = Records(250, lambda text: {"text": text})
CHATS = Records(2000, chat)
PROMPTS = Records(2000, lambda it: dict(zip(["prompt", "completion"], parts(it, 2), strict=True)))
# A cut may leave an answer blank, or more tokens than a row holds.
EXAMPLES = {"ignore_fields": ["answer"], "overflow": "truncate"}
QWEN_3 = {"chat_template": packaged("trl", "chat_templates/qwen3.jinja")}

SHAPES = {
    "Documents of 250 characters": Shape(0.8, records=SHORT),
    "Rows of 128": Shape(0.75, settings={"seq_len": 128}),
    "Prompts and completions": Shape(0.7, "SmolLM2", PROMPTS, EXAMPLES),
    "Chats of four turns": Shape(0.4, "SmolLM2", CHATS, EXAMPLES),
    "Chats with Qwen3's template": Shape(0.3, "SmolLM2", CHATS, EXAMPLES | QWEN_3),
    **{name: Shape(0.7, name) for name in ("SmolLM2", "Llama 3", "Mistral", "ModernBERT")},
    **{name: Shape(goal, name) for name, goal in [("BERT", 0.5), ("T5", 0.4), ("XLM-R", 0.3)]},
}


def write(records: Records, corpus: Path, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        texts = common.texts_of(corpus)
        # Examples are all of one size, so they are cut across documents.
        for text in texts if records is SHORT else ["\n".join(texts)]:
            for start in range(0, len(text), records.characters):
                record = records.make(text[start : start + records.characters])
                print(json.dumps(record, ensure_ascii=False), file=file)
        file.flush()
        os.fsync(file.fileno())


def seconds(data: Path, shape: Shape) -> tuple[float, float]:
    """The time of an epoch, by the clock and of the daemon's CPU."""
    settings = settings_of(shape.tokenizer) | (shape.settings or {})
    started = time.perf_counter()
    loader = common.open_loader(data, **settings)
    for _ in loader:
        pass
    taken = time.perf_counter() - started, common.cpu_seconds(common.daemon_of(loader))
    common.stop_daemon(loader)
    return taken


def main() -> bool:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = common.arguments(parser)
    warnings.simplefilter("ignore")
    print(f"{common.machine()}; medians and ranges")
    shapes = [Shape(1), *(SHAPES[name] for name in options.only)]
    with tempfile.TemporaryDirectory() as folder:
        files: dict[Records | None, Path] = {None: options.corpus}
        for records in {it.records for it in shapes if it.records}:
            files[records] = Path(folder, f"{len(files)}.jsonl")
            write(records, options.corpus, files[records])
        times = [[seconds(files[it.records], it) for it in shapes] for _ in range(options.rounds)]
    main_job, *others = np.transpose(times, (1, 2, 0))
    print("| Job | Share of the main job | By CPU time |\n|---|---|---|")
    shares = {name: (main_job / it).tolist() for name, it in zip(options.only, others, strict=True)}
    for name, (by_clock, by_cpu) in shares.items():
        print(f"| {name} | {spread(by_clock)} | {spread(by_cpu)} |")
    medians = {name: (statistics.median(it[0]), SHAPES[name].goal) for name, it in shares.items()}
    met = [common.verdict(n, f"{it:.2f}", str(goal), it >= goal) for n, (it, goal) in medians.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())

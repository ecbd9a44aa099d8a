"""Other tokenizers, records, formats, settings and commands, as shares of the main job's rate.

Every job reads the same text, cut up as its shape needs, and its time includes its start. The
share by CPU time stands beside it, as other work on the machine changes that little.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import common
import copies
import numpy as np
from common import spread
from vocabularies import packaged, settings_of


class Shape(NamedTuple):
    goal: float = 1 / 3
    tokenizer: str = "GPT-2"
    write: copies.Writer | None = None
    settings: dict[str, Any] | None = None
    command: str | None = None
    """What is run in place of a loader. It may write to the folder `out`, as may a loader."""


def plain(**settings: Any) -> Shape:
    return Shape(write=copies.with_fields, settings=settings)


# A cut may leave an answer blank, or more tokens than a row holds.
EXAMPLES = {"ignore_fields": ["answer"], "overflow": "truncate"}
QWEN_3 = {"chat_template": packaged("trl", "chat_templates/qwen3.jinja")}
TEKKEN = packaged("mistral_common", "data/tekken_240911.json")
SEQ_LEN = f"--seq-len {common.SEQ_LEN}"
ALL_FLAT_FIELDS = ["input_ids", "labels", "shift_labels", "loss_mask", "position_ids", "cu_seqlens"]
TOKENIZERS = dict.fromkeys(["SmolLM2", "Llama 3", "Llama 4", "DeepSeek", "Qwen"], 0.7)
TOKENIZERS |= {"Mistral": 0.7, "ModernBERT": 0.7, "BERT": 0.5, "T5": 0.4, "XLM-R": 0.3}

SHAPES = {
    **{name: Shape(goal, name) for name, goal in TOKENIZERS.items()},
    "tekken": Shape(0.7, settings={"tokenizer": TEKKEN, "eos": "auto"}),
    **{name: Shape(0.7, write=write) for name, write in copies.FORMATS.items()},
    "Short documents": Shape(0.8, write=copies.short_texts),
    "Short rows": Shape(0.75, settings={"seq_len": 128}),
    "Prompts": Shape(0.7, "SmolLM2", copies.prompts, EXAMPLES),
    "Chats": Shape(0.4, "SmolLM2", copies.chats, EXAMPLES),
    "Qwen3's chats": Shape(0.3, "SmolLM2", copies.chats, EXAMPLES | QWEN_3),
    "concat": plain(packing="concat"),
    "where": plain(where="score >= 1"),
    "template": plain(template="{{ text }}"),
    "holdout": plain(holdout=0.001),
    "keep": plain(keep="score", id_key="id"),
    "More fields": plain(fields=[*ALL_FLAT_FIELDS, "segment_ids", "document_ids"]),
    "global_batch_tokens": plain(global_batch_tokens=1 << 19),
    "An empty cache": plain(cache="out"),
    "prepare": Shape(command="prepare --out out"),
    "inspect": Shape(command=f"inspect {SEQ_LEN}"),
    "trace": Shape(command=f"trace {SEQ_LEN} --micro-batch-size {common.ROWS} --steps 0-999999"),
}


def cpu_of_commands() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(data: Path, shape: Shape) -> tuple[float, float]:
    """The time of an epoch, by the clock and of the daemon's or the command's CPU."""
    settings = settings_of(shape.tokenizer) | (shape.settings or {})
    shutil.rmtree("out", ignore_errors=True)
    os.sync()
    started, before = time.perf_counter(), cpu_of_commands()
    if shape.command:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command = [common.EXECUTABLE, *shape.command.split(), str(data), *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started, cpu_of_commands() - before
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
    print(f"{common.machine()}; {options.corpus.stat().st_size / 1e6:.0f} MB; medians and ranges")
    shapes = [Shape(), *(SHAPES[name] for name in options.only)]
    texts = common.texts_of(options.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        data: dict[copies.Writer | None, Path] = {None: options.corpus}
        for write in {it.write for it in shapes if it.write}:
            data[write] = Path(tempfile.mkdtemp(dir=scratch))
            write(texts, data[write])
        times = [[seconds(data[it.write], it) for it in shapes] for _ in range(options.rounds)]
    main_job, *others = np.transpose(times, (1, 2, 0))
    print(f"The main job takes {spread(main_job[0].tolist())} s")
    print("| Job | Share of the main job | By CPU time |\n|---|---|---|")
    shares = {name: (main_job / it).tolist() for name, it in zip(options.only, others, strict=True)}
    for name, (by_clock, by_cpu) in shares.items():
        print(f"| {name} | {spread(by_clock)} | {spread(by_cpu)} |")
    found = {name: (statistics.median(it[0]), SHAPES[name].goal) for name, it in shares.items()}
    met = [common.verdict(n, f"{it:.2f}", f"{of:.2f}", it >= of) for n, (it, of) in found.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())

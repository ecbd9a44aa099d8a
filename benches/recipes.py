"""What a simple `where` costs: the bytes read in a second of the daemon's CPU time.

The filter passes every record, so both sides tokenize the same text. They take turns within one
run, and CPU time is counted instead of wall time, so that other work on the machine matters little.
"""

import json
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import common
import pyarrow as pa
import pyarrow.parquet as pq

WHERE = "score >= 0 and meta.lang == 'en'"
GOAL = 0.85


def megabytes_a_second(data: Path, text_bytes: int, where: str | None) -> float:
    loader = common.open_loader(data, where=where)
    daemon = common.daemon_of(loader)
    for _ in loader:
        pass
    seconds = common.cpu_seconds(daemon)
    common.stop_daemon(loader)
    return text_bytes / seconds / 1e6


def main() -> bool:
    options = common.arguments(common.parser(__doc__))
    warnings.filterwarnings("ignore", "the trainer waited")
    texts = common.texts_of(options.corpus)
    text_bytes = sum(len(text.encode()) for text in texts)
    records = [{"text": it, "score": n % 5, "meta": {"lang": "en"}} for n, it in enumerate(texts)]
    print(f"{common.machine()}; {len(texts)} records, {text_bytes / 1e6:.0f} MB of text")
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        jsonl, parquet = Path(folder, "data.jsonl"), Path(folder, "data.parquet")
        jsonl.write_text("".join(json.dumps(it, ensure_ascii=False) + "\n" for it in records))
        pq.write_table(pa.Table.from_pylist(records), parquet, row_group_size=1000)
        for data in (jsonl, parquet):
            rounds = [
                [megabytes_a_second(data, text_bytes, where) for where in (None, WHERE)]
                for _ in range(options.rounds)
            ]
            plain, filtered = zip(*rounds, strict=True)
            ratios = [after / before for before, after in rounds]
            print(
                f"{data.suffix}: {common.spread(plain)} MB/s, {common.spread(filtered)} with where"
            )
            is_met = statistics.median(ratios) >= GOAL
            verdicts.append(common.verdict("ratio", common.spread(ratios), str(GOAL), is_met))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())

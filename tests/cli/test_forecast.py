"""`inspect --tokens`, against the run that it foretells."""

import json
from collections import Counter

import pytest
import support
from stream import plans

import batchring

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")
TOKENS = 40_000


@pytest.fixture
def job_file(tmp_path):
    for at, (name, documents) in enumerate({"web": 3000, "math": 100, "idle": 9}.items()):
        plans.Source(tmp_path / name, at, "zstd", documents)
    (tmp_path / "job.toml").write_text("""
        seq_len = 32
        overflow = "truncate"
        repeat = true
        shuffle_tokens = 500
        data = [
            { path = "web", weight = [[0, 19], [2e4, 1], [9e9, 2]] },
            { path = "math", weight = 1 },
            { path = "idle", weight = 0 },
        ]
    """)
    return tmp_path / "job.toml"


def inspect(*arguments):
    return json.loads(support.cli("inspect", *arguments, "--json").stdout)


def test_it_foretells_a_run(job_file):
    report = inspect(job_file, "--tokens", "4e4")
    with batchring.Loader.from_job(
        job_file, micro_batch_size=1, fields=["input_ids", "attention_mask"]
    ) as loader:
        tokens = []
        while len(tokens) < TOKENS:
            tokens += plans.tokens_of(next(loader))
    first, second = report["plan"]["phases"]
    assert (first["start"], first["end"], second["end"]) == (0, 20_000, TOKENS)
    assert first["shares"] + second["shares"] == pytest.approx([0.95, 0.05, 0, 0.5, 0.5, 0])

    web, math, idle = report["plan"]["sources"]
    given = Counter(token // plans.IDS_A_SOURCE for token in tokens)
    assert [web["tokens"], math["tokens"]] == pytest.approx([given[0], given[1]], rel=0.02)
    distinct = {token for token in tokens if token // plans.IDS_A_SOURCE == 1}
    assert math["pass_tokens"] == len(distinct)
    assert math["passes"] == pytest.approx(given[1] / len(distinct), rel=0.02)
    assert math["runs_out_at"] == pytest.approx(max(map(tokens.index, distinct)), abs=600)
    assert (web["runs_out_at"], idle["runs_out_at"], idle["passes"]) == (None, None, 0)

    warnings = {it["kind"]: it["message"] for it in report["warnings"]}
    assert '"math"' in warnings["many-repeats"] and "9000000000" in warnings["unreached-phase"]


def test_it_foretells_a_run_that_limits_end(job_file):
    job_file.write_text(
        job_file.read_text().replace("weight = 1 }", "weight = 1, max_passes = 1 }")
    )
    report = inspect(job_file, "--tokens", TOKENS, "--max-tokens", "3e4")
    settings = {"micro_batch_size": 8, "fields": ["input_ids", "attention_mask"]}
    with batchring.Loader.from_job(job_file, max_tokens=3e4, **settings) as loader:
        sources = [token // plans.IDS_A_SOURCE for token in plans.take(loader)]
    *_, last = report["plan"]["phases"]
    web, math, _ = report["plan"]["sources"]
    assert last["shares"] == [1, 0, 0] and last["end"] == pytest.approx(len(sources), abs=32)
    assert last["start"] == pytest.approx(len(sources) - sources[::-1].index(1), abs=600)
    assert (web["tokens"], math["tokens"]) == (30_000, sources.count(1))
    assert (math["passes"], math["runs_out_at"]) == (1, None)
    assert {"ends-early", "many-repeats"} & {it["kind"] for it in report["warnings"]} == {
        "ends-early"
    }


def test_it_shows_the_plan_as_text(job_file):
    shown = support.cli("inspect", job_file, "--tokens", TOKENS).stdout
    assert "  from 0: web 95.0%, math 5.0%\n  from 20,000: web 50.0%, math 50.0%\n" in shown


def test_one_source_makes_as_many_passes_as_epochs(job_file):
    data = job_file.with_name("math")
    whole = inspect(data)
    (source,) = inspect(data, "--tokens", 3 * whole["tokens"])["plan"]["sources"]
    assert "plan" not in whole and (source["passes"], source["runs_out_at"]) == (3, whole["tokens"])


@pytest.mark.parametrize("tokens", ["0", "1.5", "many", "1e30", "nan"])
def test_a_count_that_is_none_is_refused(job_file, tokens):
    assert "whole number" in support.cli("inspect", job_file, "--tokens", tokens, status=2).stderr

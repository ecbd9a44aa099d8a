"""A replan knows a source wherever it lies, and never starts its files afresh."""

import json
import shutil
from collections import Counter

import pytest
import support
from stream import plans
from stream.plans import rest_of, run

from batchring import StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*only be read from its start")


@pytest.fixture
def web(tmp_path):
    return plans.Source(tmp_path / "all/web", 0, "zstd")


@pytest.fixture
def code(tmp_path):
    return plans.Source(tmp_path / "all/code", 1, "gzip")


def weighted(*paths):
    return {"data": [{"path": path, "weight": 1} for path in paths]}


def as_of_0_2(state):
    """Its sources have no samples, and an only source has just its name."""
    sources = json.loads(state["fingerprint"]["data"])["sources"]
    known = [{key: it for key, it in source.items() if key != "content"} for source in sources]
    state = support.in_format_1(state)
    state["fingerprint"]["data"] += "\n" + json.dumps(known if known[1:] else known[0]["name"])
    return state


def test_a_source_that_was_copied_under_a_new_name_goes_on(web, code, tmp_path):
    before, state = run(weighted(web.path, code.path), steps=9)
    code.path = shutil.copytree(code.path, tmp_path / "copy")
    after, state = run(weighted(web.path, code.path), state, 9)
    assert code.among(before + after + rest_of(code, state)) == code.tokens


def test_without_samples_such_a_source_needs_its_name(web, code, tmp_path):
    before, state = run(weighted(web.path, code.path), steps=9)
    job = weighted(web.path, shutil.copytree(code.path, tmp_path / "copy")) | {"seq_len": 32}
    with pytest.raises(StateError, match=r'"copy" would start afresh.*"name": "code"'):
        run(job, as_of_0_2(state), 1)
    job["data"][1]["name"] = "code"
    after, state = run(job, as_of_0_2(state), 9)
    assert code.among(before + after + rest_of(code, state)) == code.tokens


def test_other_data_with_the_same_names_and_sizes_starts_afresh(tmp_path):
    one, other = (tmp_path / name / "a.jsonl" for name in ("one", "other"))
    for path, first in (one, 1000), (other, 5000):
        path.parent.mkdir()
        path.write_bytes(plans.records([[first + n] * 16 for n in range(99)]))
    _, state = run({"data": one.parent, "repeat": False}, steps=3)
    after = run({"data": other.parent, "repeat": False, "seq_len": 32}, state)[0]
    assert Counter(after) == dict.fromkeys(range(5000, 5099), 16)


SHAPES = {
    "folder to subfolders": lambda at: ({"data": at}, weighted(at / "web", at / "code")),
    "folder to one file": lambda at: ({"data": at}, {"data": at / "web/part-1.jsonl.zst"}),
    "subfolders to folder": lambda at: (weighted(at / "web", at / "code"), {"data": at}),
    "subfolder to folder": lambda at: ({"data": at / "web"}, {"data": at}),
    "glob to folder": lambda at: (weighted(at / "*/part-0*", at / "*/part-1*"), {"data": at}),
    "folder to glob": lambda at: ({"data": at}, weighted(at / "*/part-0*")),
}


@pytest.mark.parametrize("release", ["0.2", "this"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_source_over_a_removed_ones_files_is_refused(web, code, shape, release):
    old, new = SHAPES[shape](web.path.parent)
    _, state = run(old, steps=9)
    with pytest.raises(StateError, match=r"would start afresh.*come twice.*weight of 0"):
        run(new, as_of_0_2(state) if release == "0.2" else state, 1)


def test_it_is_refused_after_the_folder_has_moved_too(web, code, tmp_path):
    _, state = run({"data": web.path.parent}, steps=9)
    moved = shutil.copytree(web.path.parent, tmp_path / "ssd/all")
    with pytest.raises(StateError, match="would start afresh"):
        run(weighted(moved / "web", moved / "code"), state, 1)


def test_a_default_name_that_changes_asks_for_no_fresh_start(web, tmp_path):
    _, state = run({"data": web.path}, steps=9)
    shutil.copy(web.path / "part-0.jsonl.zst", web.path / "part-9.jsonl.zst")
    job = weighted(web.path, plans.Source(tmp_path / "more/web", 1).path)
    with pytest.raises(StateError, match="would start afresh"):
        run(job, state, 1)
    job["data"][0]["name"], job["data"][1]["name"] = "again", "more"
    assert run(job, state, 1)[0]


def test_it_is_refused_in_a_later_replan_too_unless_both_are_in_the_job(web, code, tmp_path):
    other = plans.Source(tmp_path / "other", 2)
    _, state = run({"data": web.path.parent}, steps=9)
    _, state = run({"data": other.path}, state, 1)
    with pytest.raises(StateError, match="would start afresh"):
        run(weighted(other.path, web.path), state, 1)
    both = {"data": [{"path": web.path.parent, "weight": 0}, web.entry(1)]}
    assert web.among(run(both, state, 1)[0])


def test_a_renamed_file_is_refused_and_a_sibling_is_not(web, tmp_path):
    first, second = (web.path / f"part-{n}.jsonl.zst" for n in (0, 1))
    _, state = run({"data": first}, steps=9)
    with pytest.raises(StateError, match="would start afresh"):
        run({"data": shutil.copy(first, tmp_path / "renamed.jsonl.zst")}, state, 1)
    assert run({"data": second}, state, 1)[0]


def test_a_long_list_of_files_can_be_removed_and_keeps_the_state_small(web, tmp_path):
    many = plans.Source(tmp_path / "many", 1, files=400)
    listed = {"path": sorted(many.path.iterdir()), "name": "many", "weight": 1}
    before, state = run({"data": [web.entry(1), listed]}, steps=9)
    assert len(json.dumps(state)) < 3000
    after, state = run({"data": [web.entry(1)]}, state, 3)
    assert web.among(before + after + rest_of(web, state)) == web.tokens
    assert many.among(before + rest_of(many, state)) == many.tokens

"""A flag or a keyword never undoes in passing what a job file keeps out of training."""

import json

import pytest
import support
from saving import save

import batchring

TOP = 'tokenizer = "builtin"\nseq_len = 8\n'
FILTER = """where = "score >= 3 and lang != 'x y'"\n"""
ENTRY = '[[data]]\npath = "web"\n'


@pytest.fixture
def open_job(tmp_path, monkeypatch):
    records = [{"text": f"{n}", "score": n % 5, "lang": "en", "id": n} for n in range(20)]
    save(tmp_path / "web/a.jsonl", "".join(json.dumps(it) + "\n" for it in records).encode())
    save(tmp_path / "web2/a.jsonl", b'{"text": "other"}\n')
    monkeypatch.chdir(tmp_path)

    def open_job(text, **settings):
        job = save(tmp_path / "job.toml", (TOP + text).encode())
        return batchring.Loader.from_job(job, micro_batch_size=1, **settings)

    return open_job


@pytest.mark.parametrize(
    ("text", "given", "said"),
    [
        (FILTER + ENTRY, {"where": "score >= 4"}, 'says nothing of "lang"'),
        (FILTER + ENTRY, {"where": None}, "would undo the job file's where"),
        ('keep = "score >= 4"\n' + ENTRY, {"keep": 0.5}, 'says nothing of "score"'),
        ("max_passes = 2\n" + ENTRY, {"max_passes": None}, "would undo the job file's max_passes"),
        ("holdout = 0.1\n" + ENTRY, {"holdout": None}, "could train on what another validates"),
        ("holdout = 0.1\n" + ENTRY, {"holdout": 0.05}, "change holdout in the file"),
        ("holdout = 0.1\n" + ENTRY, {"holdout_by": "id"}, "change holdout_by in the file"),
        (ENTRY + "holdout = 0.1", {"holdout_by": "id"}, "change holdout_by in the file"),
        (ENTRY + "exclude = [5000000001]", {"id_key": "id"}, "would match no document"),
        (ENTRY + "holdout = 0.1", {"data": "web"}, "web, and lacks its holdout"),
        (ENTRY + FILTER, {"data": ["web2", "./web/a.jsonl"]}, "web, and lacks its where"),
        (ENTRY + FILTER, {"data": "w*/*.jsonl"}, "web, and lacks its where"),
        (ENTRY + FILTER, {"data": {"path": "web", "where": "id"}}, 'says nothing of "score"'),
        ("holdout = 0.1\n" + ENTRY, {"data": {"path": "web", "holdout": 0.2}}, "change holdout"),
        (
            'holdout = 0.1\ndata = "web"',
            {"data": {"path": "web", "holdout": 0.2}},
            "change holdout",
        ),
    ],
)
def test_what_would_let_documents_in_is_refused(open_job, text, given, said):
    with pytest.raises(batchring.SettingsError, match=said):
        open_job(text, **given)
    if all(isinstance(it, str | float) for it in given.values()):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        assert said in support.cli("inspect", "job.toml", *flags, status=2).stderr


@pytest.mark.parametrize(
    ("text", "given", "count"),
    [
        (FILTER + ENTRY, {"where": "lang == 'en' and score >= 4"}, 4),
        ('keep = "score / 5"\n' + ENTRY, {"keep": "score >= 3"}, 8),
        ('keep = "score / 5"\n' + ENTRY, {"keep": 1}, 20),
        ("holdout = 1e-9\nepoch_tokens = 2\n" + ENTRY, {"holdout": 1e-9, "epoch_tokens": None}, 20),
        (ENTRY + FILTER, {"data": "web2"}, 1),
        (ENTRY + FILTER, {"data": {"path": "web", "where": None}}, 20),
        (ENTRY + FILTER, {"data": "web", "where": "score > 3 and lang"}, 4),
    ],
)
def test_what_is_plainly_meant_replaces_the_files(open_job, text, given, count):
    with open_job(text, packing="pad", **given) as loader:
        assert sum(batch.num_rows for batch in loader) == count

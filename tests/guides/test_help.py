"""What `help(batchring.Loader)` says is true."""

import ast
import inspect
import re

import support

import batchring
from batchring import _settings

HELP = inspect.getdoc(batchring.Loader)
SETTINGS = re.findall(r"^    (\w+)(?:=(\S+))?  +[A-Z]", HELP, re.MULTILINE)


def test_its_example_runs(tmp_path, monkeypatch, capsys):
    support.write_jsonl(tmp_path / "data/a.jsonl", ["one", "two"])
    monkeypatch.chdir(tmp_path)
    exec(HELP.split("\n\n")[1].strip(), {"Loader": batchring.Loader})
    assert capsys.readouterr().out == "(8, 2048)\n"


def test_its_settings_exist_and_have_the_defaults_shown(numbered):
    assert {name for name, _ in SETTINGS} <= set(_settings.Settings.__annotations__)
    defaults = {name: ast.literal_eval(value) for name, value in SETTINGS if value}
    job, _ = numbered(support.random_lengths(0, 30, 20))
    with batchring.Loader(**job) as plain, batchring.Loader(**job, **defaults) as spelled_out:
        # Loaders share a daemon only if their job settings are equal.
        assert defaults and plain.stats()["daemon_pid"] == spelled_out.stats()["daemon_pid"]
        assert support.digest(next(plain)) == support.digest(next(spelled_out))

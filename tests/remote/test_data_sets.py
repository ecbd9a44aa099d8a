"""Data sets on the hub, and their configurations and splits."""

import json
import shutil
import sys
from pathlib import Path

import corpora
import psutil
import pytest
import support
from corpora import JOB, read, stream
from servers import COMMIT

import batchring

SET, OTHER_COMMIT = "hf://datasets/lab/corpus", "beef" * 10

# For each data set: its card, its files, and the configurations and splits to compare.
SETS = {
    "declared": (
        """
        configs:
        - config_name: default
          data_files: [{split: train, path: data/*/*}]
        - config_name: sample-10BT
          data_files:
          - {split: train, path: [sample/10BT/*, ./extra.jsonl]}
          - {split: test, path: "sample/**/held*"}
        """,
        "data/a/0 data/b/1 data/top sample/10BT/0 sample/10BT/1 sample/x/y/held extra",
        [(None, None), ("sample-10BT", None), ("sample-10BT", "test")],
    ),
    "folders": (
        """
        configs:
        - {config_name: en, data_dir: en}
        - {config_name: de, data_dir: de, default: true}
        - {config_name: all, data_files: "*/train*"}
        """,
        "en/train en/test de/train-0 de/train-1 de/dev",
        [(None, None), ("en", "test"), ("de", "validation"), ("all", None)],
    ),
    "shards": (
        "license: mit",
        "data/train-00000-of-00002 data/train-00001-of-00002 data/train_sft-00000-of-00001-ab",
        [(None, None), (None, "train_sft")],
    ),
    "folder_names": (
        None,
        "train/a x/my-training.2/b test/c val_1/d train/.g/h",
        [(None, None), (None, "test"), (None, "validation")],
    ),
    "file_names": (
        None,
        "train x/c4-train.0 train1 c4-validation.0 eval_set",
        [(None, None), (None, "test"), (None, "validation")],
    ),
    "merged": (
        """
        configs:
        - &first {config_name: v1, data_files: clean/**}
        - {<<: *first, config_name: default, unknown_key: 1}
        """,
        "clean/a clean/__pycache__/b raw",
        [(None, None), ("v1", None)],
    ),
    "apart": ("configs: [{config_name: a, data_files: raw.jsonl}]", "clean raw", [(None, None)]),
    "lines": (
        """
        configs:
        - {config_name: default, data_files: "*.txt"}
        - {config_name: paragraphs, data_files: "*.txt", sample_by: paragraph}
        - {config_name: whole, data_files: "*.txt", sample_by: document}
        """,
        "a.txt",
        [(None, None), ("paragraphs", None), ("whole", None)],
    ),
    "no_names": (None, "a b/c notes.txt", [(None, None)]),
}


def write_set(folder, card, names):
    """Each file has one document, which is its name."""
    for name in names.split():
        file = folder / (name if name.endswith(".txt") else f"{name}.jsonl")
        corpora.write(file, b"A note" if name.endswith(".txt") else corpora.jsonl([name]))
    if card:
        lines = [line.removeprefix(" " * 8) for line in card.strip().splitlines()]
        (folder / "README.md").write_text("\n".join(["---", *lines, "---", "# A card", "---"]))


def names_read(data, **settings):
    return sorted(bytes(ids[:-1]).decode() for ids in support.read_documents(data, **settings))


def test_the_files_are_those_that_datasets_chooses(tmp_path):
    cases = []
    for name, (card, names, choices) in SETS.items():
        write_set(tmp_path / "lab" / name, card, names)
        cases += [(name, *choice) for choice in choices]
    (tmp_path / "lab/lines/a.txt").write_text("one\ntwo")
    apart = "configs: [{config_name: b, data_files: clean.jsonl}]"
    (tmp_path / "lab/apart/.huggingface.yaml").write_text(apart)
    code = """if True:
        import datasets, json, sys
        def names(name, config, split):
            rows = datasets.load_dataset(f"{sys.argv[1]}/{name}", config, streaming=True)
            return sorted(row["text"] for row in rows[split or "train"])
        print(json.dumps([names(*case) for case in json.loads(sys.argv[2])]))"""
    done = support.run(sys.executable, "-c", code, tmp_path / "lab", json.dumps(cases))
    for (name, config, split), expected in zip(cases, json.loads(done.stdout), strict=True):
        assert names_read(f"hf://datasets/lab/{name}", config=config, split=split) == expected
        assert names_read(tmp_path / "lab" / name, config=config, split=split) == expected


def test_the_hub_a_bucket_and_a_folder_keep_one_account(tmp_path):
    for place in "lab/set", "bucket/set":
        write_set(tmp_path / place, None, "web gsm8k_train gsm8k_test _temporary/0/web")
    for data in "hf://datasets/lab/set", "s3://bucket/set", "s3://bucket/set/**/*.jsonl":
        with pytest.raises(batchring.SettingsError, match=r"gsm8k_test.*set split"):
            names_read(data)
        assert names_read(data, split="train") == ["gsm8k_train", "web"]
        assert names_read(data, split="all") == ["gsm8k_test", "gsm8k_train", "web"]


def test_a_card_is_obeyed_inside_a_folder_unless_config_is_none(tmp_path):
    card = "configs: [{config_name: a, data_files: [{split: train, path: b.jsonl}]}]"
    write_set(tmp_path / "sets/one", card, "b sample/b")
    write_set(tmp_path / "sets/two", None, "c")
    for data in tmp_path / "sets", tmp_path / "sets/*":
        assert names_read(data) == names_read(data, split="all") == ["b", "c"]
        assert names_read(data, config="none") == ["b", "c", "sample/b"]


def test_every_key_by_which_datasets_changes_rows_is_refused(tmp_path):
    code = """if True:
        import dataclasses, importlib
        for kind in "json", "csv", "parquet", "text", "arrow":
            module = importlib.import_module(f"datasets.packaged_modules.{kind}.{kind}")
            config = getattr(module, f"{kind.title()}Config")
            print(*(it.name for it in dataclasses.fields(config)))"""
    # These choose files, tune speed, give the types of columns, or say what to do about damage.
    others = """name version data_dir data_files description features use_threads block_size
        chunksize batch_size fragment_scan_options memory_map engine verbose newlines_in_values
        on_mixed_types parse_agent_traces mangle_dupe_cols true_values false_values keep_default_na
        na_filter thousands decimal float_precision date_format skip_blank_lines error_bad_lines
        warn_bad_lines on_bad_lines on_bad_files"""
    keys = set(support.run(sys.executable, "-c", code).stdout.split()) - set(others.split())
    assert {"filters", "field", "column_names"} < keys
    for key in keys:
        write_set(tmp_path / "set", f"configs: [{{config_name: a, {key}: [1]}}]", "a")
        with pytest.raises(batchring.DataError, match=f'sets "{key}".*set config to "none"'):
            names_read(tmp_path / "set")


def test_the_hubs_own_client_accepts_the_mock(tmp_path, corpus):
    code = """if True:
        import sys
        from huggingface_hub import snapshot_download
        wanted = {"repo_type": "dataset", "allow_patterns": "zst/*"}
        snapshot_download("lab/corpus", local_dir=sys.argv[1], **wanted)"""
    support.run(sys.executable, "-c", code, tmp_path / "copy")
    assert stream(f"{SET}/zst") == stream(tmp_path / "copy/zst") == stream(corpus / "zst")


def test_each_file_is_resolved_once_and_the_token_stays_with_the_hub(tmp_path, server, corpus):
    server.token = "hf_secret"
    corpora.write(tmp_path / "home/hub/token", b"hf_secret\n")
    assert stream(f"{SET}/jsonl") == stream(corpus / "jsonl")
    resolves = [it for it in server.requests if "/resolve/" in it.path]
    assert len(resolves) == 3 < len(server.storage.requests)
    assert all(COMMIT in it.path and not it.headers["Range"] for it in resolves)
    assert not any(it.headers["Authorization"] for it in server.storage.requests)


def test_links_that_expire_are_renewed(server, corpus):
    def expire(request):
        if len(server.storage.requests) >= 4:
            server.storage.signature = "second-signature"

    server.storage.intercept = expire
    assert stream(f"{SET}/jsonl") == stream(corpus / "jsonl")
    assert 3 < server.count("/resolve/") <= 6


@pytest.fixture
def second_commit(tmp_path, server):
    """A commit with other content under the same names and sizes."""
    folder = shutil.copytree(
        tmp_path / "lab/corpus/jsonl", tmp_path / f"lab/corpus@{OTHER_COMMIT}/jsonl"
    )
    for file in folder.glob("[ae]/**/*.jsonl"):
        file.write_bytes(file.read_bytes().replace(b"a", b"b"))
    return folder


@pytest.mark.parametrize("revision", ["v2", "refs/convert/parquet", "a%2Fb", OTHER_COMMIT])
def test_revisions(revision, server, second_commit):
    server.branches[revision.replace("%2F", "/")] = OTHER_COMMIT
    found, stats = read(f"{SET}@{revision}/jsonl/a")
    assert found == stream(second_commit / "a")
    assert stats["commits"] == {f"lab/corpus@{revision}": OTHER_COMMIT}


def test_a_run_stays_on_its_commit_when_its_daemon_dies(server, corpus, second_commit):
    with support.open_loader(JOB, data=f"{SET}/jsonl") as loader:
        batches = iter(loader)
        digests = [support.digest(next(batches))]
        server.branches["main"] = OTHER_COMMIT
        support.kill(psutil.Process(loader.stats()["daemon_pid"]))
        with pytest.warns(RuntimeWarning, match="died"):
            digests += map(support.digest, batches)
    assert digests == stream(corpus / "jsonl")[1:]


def test_ranks_on_different_commits_stop(server, second_commit, setenv):
    job = JOB | {"data": f"{SET}/jsonl", "world_size": 2}
    with support.open_loader(job, rank=0) as first:
        server.branches["main"] = OTHER_COMMIT
        # Another token means another daemon, as another machine would.
        setenv(HF_TOKEN="other")
        with support.open_loader(job, rank=1) as second:
            theirs = []
            second.check_ranks(lambda terms: theirs.append(terms) or theirs)
            with pytest.raises(batchring.SettingsError, match=f"different commits.*{OTHER_COMMIT}"):
                first.check_ranks(lambda terms: [terms, *theirs])


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("missing", {}, "has no data set lab/missing.*check the spelling.*HF_TOKEN"),
        ("declared@v9", {}, "no such revision"),
        (
            "declared",
            {"config": "x"},
            'no configuration "x": set config to one of ."default", "sample',
        ),
        ("declared", {"split": "dev"}, 'no split "dev": set split to one of ."train"'),
        ("declared/nothing", {}, "does not exist"),
        ("declared/extra.jsonl", {"split": "train"}, "is a file"),
        ("scripted", {}, "made by a script, scripted.py.*refs/convert/parquet"),
        ("gated", {}, "is gated: accept its terms at http.*/datasets/lab/gated, and set HF_TOKEN"),
    ],
)
def test_refusals_name_the_next_step(name, settings, words, tmp_path, server):
    for folder in ("declared", "scripted", "gated"):
        write_set(tmp_path / "lab" / folder, *SETS["declared"][:2])
    (tmp_path / "lab/scripted/scripted.py").write_text("")
    server.token = "hf_secret" if name == "gated" else None
    with pytest.raises(batchring.Error, match=words):
        stream(f"hf://datasets/lab/{name}", **settings)


ALIASES = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)]
HUGE_CARDS = {
    "aliases": ("\n".join(["configs: &a0 x", *ALIASES]), "repeats too much"),
    "nesting": ("- " * 200_000 + "configs", "nests too deeply"),
    "pattern": (f"configs: [data_files: '{'?' * 500_000}']", "README.md: .*size limit|NFA"),
}


@pytest.mark.parametrize("name", HUGE_CARDS)
def test_a_card_cannot_take_the_daemon_down(name, tmp_path):
    card, words = HUGE_CARDS[name]
    write_set(tmp_path, card, "train")
    with pytest.raises(batchring.DataError, match=words):
        stream(tmp_path, split="train")


def test_a_card_may_have_aliases(tmp_path):
    write_set(tmp_path, "files: &files [a*]\nconfigs: [data_files: *files]", "a b")
    assert names_read(tmp_path, split="train") == ["a"]


def test_offline_makes_no_request(server, setenv):
    setenv(HF_HUB_OFFLINE=1)
    with pytest.raises(batchring.DataError, match="HF_HUB_OFFLINE is set"):
        stream(SET)
    assert server.requests == []


def test_a_spent_quota_is_waited_out_however_often(corpus, server, setenv):
    setenv(BATCHRING_NETWORK_PATIENCE_S=1)
    spent = (429, {"RateLimit": '"api";r=0;t=1'})
    server.intercept = lambda request: spent if len(server.requests) <= 3 else None
    found, stats = read(f"{SET}/txt")
    assert found == stream(corpus / "txt") and stats["network"]["retries"] == 3
    assert "share the hub's quota: set HF_TOKEN" in Path(stats["log"]).read_text()
    server.intercept = lambda request: (429, {"RateLimit": '"api";r=0;t=300'})
    with pytest.raises(batchring.NetworkError, match=r"pause of 300 seconds.*quota: set HF_TOKEN"):
        stream(f"{SET}/zst")


def test_a_token_that_has_expired_is_left_out(tmp_path, corpus, server):
    corpora.write(tmp_path / "home/hub/token", b"stale")
    logins = (
        b"[a]\nhf_token = other\nexpires_at = 9999999999\n[b]\nhf_token = stale\nexpires_at = 9"
    )
    corpora.write(tmp_path / "home/hub/stored_tokens", logins)
    server.intercept = lambda request: (401, {}) if request.headers["Authorization"] else None
    assert stream(f"{SET}/txt") == stream(corpus / "txt")
    assert sum(bool(it.headers["Authorization"]) for it in server.requests) == 1
    with pytest.raises(
        batchring.DataError, match="`hf auth login` again, as its token has expired"
    ):
        stream("hf://datasets/lab/private")


def test_a_token_that_is_withheld_is_not_sent(server, setenv):
    setenv(HF_TOKEN="hf_secret", HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    server.token = "hf_secret"
    with pytest.raises(batchring.DataError, match=r"gated.*unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        stream(f"{SET}/txt")
    assert not any(request.headers["Authorization"] for request in server.requests)


def test_what_a_start_costs_of_the_hubs_quotas(tmp_path, server):
    """The manual's numbers follow from these."""
    server.page_size, folder = 1000, tmp_path / "lab/large"
    first = corpora.write(tmp_path / "first", corpora.zstandard.compress(corpora.jsonl(["a"] * 9)))
    write_set(folder, "configs: [{config_name: a, data_files: data/*.zst}]", "data/other")
    for number in range(2500):
        (folder / f"data/{number}.jsonl.zst").hardlink_to(first)

    def start(data, **settings):
        server.requests.clear()
        job = JOB | {"data": data, "world_size": 2, "seq_len": 8, "shuffle_tokens": 1000}
        job |= settings
        with support.open_loader(job, rank=0) as one, support.open_loader(job, rank=1):
            daemon, fingerprint = support.daemon_of(one), one.stats()["fingerprint"]
            calls = server.count("/api/"), server.count("README.md")
            support.kill(daemon)
        return fingerprint, *calls

    # The commit, the root and three pages. Both ranks read the card with one request.
    fingerprint, *calls = start("hf://datasets/lab/large")
    assert calls == [5, 1]
    assert start(f"hf://datasets/lab/large@{COMMIT}") == (fingerprint, 4, 1)
    for api_calls in (5, 1):
        found = start("hf://datasets/lab/large", cache=tmp_path / "cache")
        assert found[:2] == (fingerprint, api_calls)


def test_a_start_lists_no_folder_on_the_way_to_its_data(tmp_path, server):
    server.page_size, root = 1000, "hf://datasets/lab/set"
    card = "configs: [{config_name: a, data_files: [data/de/train/*, data/en/train/*]}]"
    write_set(tmp_path / "lab/set", card, "data/de/train/a data/en/train/a data/fr/train/a")
    (tmp_path / "lab/set/data/fr/plain").write_bytes(corpora.jsonl(["plain"]))
    for path, listed in {
        "": ["", "/data/de/train", "/data/en/train"],
        "/data/en/train": ["/data/en/train"],
        "/data/en/train/*.jsonl": ["/data/en/train"],
        "/data/*/train/*.jsonl": ["/data"],
        # A file without an extension is first taken for a folder.
        "/data/fr/plain": ["/data/fr/plain", "/data/fr"],
    }.items():
        server.requests.clear()
        assert names_read(root + path, format="jsonl")
        assert [it.path.split(COMMIT)[1] for it in server.requests if "/tree/" in it.path] == listed

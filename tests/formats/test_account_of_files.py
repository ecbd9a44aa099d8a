"""Every file under `data` is read once, or is left out by a stated rule, or the job is refused."""

import collections
import io
import json
import os
import random
import re

import numpy as np
import pytest
import saving
import support
from saving import gz, jsonl, parquet, save, zst

import batchring
from batchring import DataError, SettingsError

JOB = {"tokenizer": "builtin", "seq_len": 512, "micro_batch_size": 4, "packing": "pad"}
WRITERS = {
    ".jsonl": jsonl,
    ".jsonl.gz": lambda texts: gz(jsonl(texts)),
    ".jsonl.zst": lambda texts: zst(jsonl(texts)),
    ".parquet": lambda texts: parquet({"text": texts}),
    ".csv": lambda texts: "\n".join(["text", *texts]).encode(),
    ".txt": lambda texts: texts[0].encode(),
    ".jsonl.1": jsonl,
    "": jsonl,
}


def write(folder, names):
    """Each file has one document, which is its name."""
    for name in names.split():
        ending = next(it for it in WRITERS if name.endswith(it))
        save(folder / name, WRITERS[ending]([name]))
    return folder


def read(data, **settings):
    return sorted(bytes(ids[:-1]).decode() for ids in support.read_documents(data, **settings))


def npy(ids):
    np.save(buffer := io.BytesIO(), np.array(ids, dtype="uint16"))
    return buffer.getvalue()


def inspect(data, **settings):
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return json.loads(support.cli("inspect", data, "--tokenizer=builtin", "--json", *flags).stdout)


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train.jsonl", "test.jsonl eval.jsonl Val.csv"),
        ("training/a.jsonl training/b.parquet", "dev/a.jsonl x/c4-validation.0.jsonl.gz"),
        ("data/train-00000-of-00001.parquet", "data/unsupervised-00000-of-00001.parquet"),
        ("train.txt", "test.txt"),
        ("latest.jsonl contest.jsonl value.jsonl", ""),
        ("data/en-00000-of-00001.parquet data/de-00000-of-00001.parquet", ""),
        ("test-0.jsonl test-1.jsonl", ""),
    ],
)
def test_a_usual_layout_needs_no_setting(tmp_path, training, others):
    write(tmp_path, f"{training} {others}")
    for data in tmp_path, tmp_path / "**/*.*":
        assert read(data) == sorted(training.split())
        assert read(data, split="all") == sorted(f"{training} {others}".split())
    sides = [inspect(tmp_path, holdout=0.5, split=side) for side in ("train", "validation")]
    assert sum(side["documents"] for side in sides) == len(training.split())


def test_a_test_file_in_a_list_as_from_a_shells_glob_is_refused(tmp_path):
    write(tmp_path, "train.jsonl test.jsonl")
    files, both = sorted(tmp_path.iterdir()), ["test.jsonl", "train.jsonl"]
    with pytest.raises(SettingsError, match=r'test\.jsonl beside files for training.*"all"'):
        read(files)
    with pytest.raises(SettingsError, match="a glob that spells its split"):
        read(files, holdout=1e-9)
    assert read(files, split="all") == both
    assert read(tmp_path / "{train,test}.jsonl", holdout=1e-9) == both
    assert read(files[0]) == both[:1]


def test_a_split_leaves_out_only_other_splits(tmp_path):
    training = "books.parquet gsm8k_train.jsonl web.jsonl"
    write(tmp_path, f"{training} gsm8k_test.jsonl dev.jsonl")
    for data in tmp_path, tmp_path / "*":
        with pytest.raises(SettingsError, match=r'held-out data.*set split to "train"'):
            read(data)
        assert read(data, split="train") == read(data, holdout=1e-9) == training.split()
        assert read(data, split="validation") == ["dev.jsonl"]
        with pytest.raises(SettingsError, match='no split "extra": set split to one of'):
            read(data, split="extra")
    write(tmp_path, "train/test_cases.jsonl")
    with pytest.raises(SettingsError, match=r"test_cases\.jsonl is named for more than one split"):
        read(tmp_path, split="train")


def test_a_glob_asks_for_the_splits_that_it_spells(tmp_path):
    write(tmp_path, "train.jsonl dev.jsonl test.jsonl")
    assert read(tmp_path / "{train,dev}.jsonl") == ["dev.jsonl", "train.jsonl"]


def test_shards_state_splits_only_in_their_own_folder(tmp_path):
    names = ["a/data/train-00000-of-00001.parquet", "b/data/de-00000-of-00001.parquet"]
    assert read(write(tmp_path, " ".join(names))) == names


def test_a_folder_that_is_mostly_code_is_refused(tmp_path):
    write(tmp_path, "a.txt")
    for number in range(16):
        save(tmp_path / f"{number}.py", b"pass")
    assert read(tmp_path) == ["a.txt"]
    save(tmp_path / "16.py", b"pass")
    with pytest.raises(DataError, match=r"0\.py .* may be data: give a glob"):
        read(tmp_path)


def test_an_older_state_names_the_setting_with_which_it_goes_on(tmp_path):
    write(tmp_path, "train.jsonl test.jsonl")
    with support.open_loader(JOB, data=tmp_path, split="all") as loader:
        state, rows = support.in_format_1(loader.state_dict()), list(map(support.digest, loader))
    with pytest.raises(batchring.StateError, match='as it did, set split="all"'):
        support.open_loader(JOB, data=tmp_path, state=state)
    assert support.read_digests(JOB, data=tmp_path, split="all", state=state) == rows


def test_prepare_takes_the_same_files(tmp_path):
    write(tmp_path / "raw", "train.jsonl test.jsonl")
    support.cli("prepare", tmp_path / "raw", "--tokenizer=builtin", "--out", tmp_path / "out")
    assert read(tmp_path / "out") == ["train.jsonl"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("captions.csv a.txt b.txt", r"\.txt is plain text.* may be data: set format"),
        ("a.jsonl part-00000", "part-00000 .* may be data.*a glob"),
        ("a.jsonl a.jsonl.1", r"a\.jsonl\.1 .* may be data"),
        ("a.parquet train.txt", "train.txt is plain text"),
        ("a.jsonl a.jsonl.gz", "the same data.*keep_duplicates"),
        ("a.jsonl a.parquet", "the same data.*keep_duplicates"),
        ("a.parquet _delta_log/0.jsonl", "is a Delta table"),
    ],
)
def test_a_folder_in_doubt_is_refused(tmp_path, names, words):
    with pytest.raises(DataError, match=words):
        read(write(tmp_path, names))


def test_the_settings_that_refusals_name_settle_them(tmp_path):
    write(tmp_path / "kinds", "captions.csv a.txt")
    assert read(tmp_path / "kinds", format="csv") == ["captions.csv"]
    assert read(tmp_path / "kinds", format="text") == ["a.txt"]
    assert read(tmp_path / "kinds/*") == ["a.txt", "captions.csv"]
    write(tmp_path / "twins", "a.jsonl a.jsonl.gz _temporary/0/b.jsonl")
    (tmp_path / "twins/link.jsonl").symlink_to("a.jsonl")
    everything = ["_temporary/0/b.jsonl", "a.jsonl", "a.jsonl", "a.jsonl.gz"]
    assert read(tmp_path / "twins", keep_duplicates=True) == everything
    assert read(tmp_path / "twins/**/*.jsonl") == ["a.jsonl"]


def test_a_converted_copy_is_found_under_any_name(tmp_path):
    save(tmp_path / "raw/all.jsonl", jsonl("abc"))
    save(tmp_path / "converted/0000.parquet", parquet({"text": list("abc")}))
    with pytest.raises(DataError, match=r"0000\.parquet and .*all\.jsonl look like the same data"):
        read(tmp_path)


@pytest.mark.parametrize("stray", ["lengths.npy", "prepared/a"])
def test_token_files_are_not_taken_beside_records(tmp_path, stray):
    write(tmp_path, "a.jsonl")
    (tmp_path / "prepared").mkdir()
    if stray.endswith("npy"):
        save(tmp_path / stray, npy([7, 256]))
    else:
        saving.write_megatron(tmp_path / stray, [[7]])
    for data in tmp_path, tmp_path / "*":
        with pytest.raises(DataError, match=f"{stray}.* would be read as token ids.*set format"):
            read(data)
    assert read(tmp_path, format="jsonl") == ["a.jsonl"]


def test_a_glob_does_not_pass_a_link_to_nothing(tmp_path):
    write(tmp_path, "en/a.jsonl de/b.jsonl")
    (tmp_path / "de/a.jsonl").symlink_to("gone")
    with pytest.raises(DataError, match=r"de/a\.jsonl"):
        read(tmp_path / "*/a.jsonl")


def test_nothing_is_taken_for_what_it_is_not(tmp_path):
    numbers = save(tmp_path / "sums.txt", b"12 30 42\n")
    with pytest.raises(DataError, match='set format to "ids" or "text"'):
        read(numbers)
    assert read(numbers, format="text") == ["12 30 42\n"]

    flat = save(tmp_path / "a.npy", npy([7, 8, 0] * 3))
    with pytest.raises(SettingsError, match=r"do not have the tokenizer's EOS, 256.*set eos"):
        read(flat)
    assert support.read_documents(flat, eos=0) == [[7, 8, 0]] * 3

    stories = b"One.\n<|endoftext|>\nTwo.\n<|endoftext|>\n"
    for file in save(tmp_path / "a.txt", stories), save(tmp_path / "b.txt.gz", gz(stories)):
        with pytest.raises(DataError, match=r"sets apart, and would be read as one.*set format"):
            read(file)
        assert len(support.read_documents(file, format="text")) == 1
    one = save(tmp_path / "c.txt", b"GPT-2 has <|endoftext|> as a token.\n<|endoftext|>\n")
    assert len(support.read_documents(one)) == 1


@pytest.mark.parametrize("name", ["split", "text_key"])
def test_a_keyword_does_not_lose_to_a_job_file(tmp_path, name):
    write(tmp_path / "d", "train.jsonl validation.jsonl")
    job = save(tmp_path / "job.toml", b'[[data]]\npath = "d"\nsplit = "train"\nprompt_key = "p"\n')
    words = f"{name} would not apply to an entry of data in the job file"
    with pytest.raises(SettingsError, match=words):
        batchring.Loader.from_job(job, **JOB, **{name: "validation"})
    flag = f"--{name.replace('_', '-')}=validation"
    assert words in support.cli("inspect", job, flag, status=2).stderr
    save(job, b'[[data]]\npath = "d"\nsplit = "train"\n')
    with batchring.Loader.from_job(job, **JOB, split="train") as loader:
        assert loader.stats()["files"] == 1


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SECRET@127.0.0.1:9/a.json?sig=SECRET",
        f"https://me:{'SECRET' * 20}@127.0.0.1:9/a",
        "s3://key:SECRET/SECRET@bucket/a",
        "https://me:SECRET?SECRET@127.0.0.1:9/a",
        "ftp://SECRET@127.0.0.1:9/a?SECRET=1",
    ],
)
def test_no_malformed_setting_shows_a_secret(tmp_path, url):
    """Each of these is refused before anything is fetched."""
    file = write(tmp_path, "a.jsonl") / "a.jsonl"
    names = "tokenizer chat_template format eos seq_len holdout packing device fields tail"
    wrong = [{name: value} for name in names.split() for value in (url, [url], {url: url})]
    wrong += [
        {"data": it} for it in ([[url]], {"path": {"url": url}}, {url: 1}, {"path": [url, 1]})
    ]
    for settings in [*wrong, {url: 1}, {"data": {"path": file, "weight": url}}]:
        with pytest.raises(batchring.Error) as raised:
            batchring.Loader(**JOB | {"data": file} | settings)
        assert "SECRET" not in str(raised.value), settings


def test_datasets_come_in_the_order_of_their_list(tmp_path):
    import datasets

    sets = {name: datasets.Dataset.from_dict({"text": [name]}) for name in "abc"}
    for name in "bc":
        sets[name].save_to_disk(tmp_path / name)
        sets[name] = datasets.load_from_disk(tmp_path / name)
    for order in "abc", "cba", "bc", "aa":
        assert support.read_documents([sets[it] for it in order]) == support.builtin_ids(order)


FOLDERS = ["", "", "", "en/", "web/2024/", "train/", "test/", "_temporary/0/"]
STEMS = ["part", "part", "books", "contest", "train", "c4-train.", "validation", "eval_"]
HELD_OUT = re.compile(r"(?<![a-z])(test|validation|eval)(?![a-z])")
TRAINING = re.compile("train")
NOT_DATA = ["README.md", "LICENSE", "figure.png", "dataset_info.json", "_SUCCESS", "load.py"]
RECORDS = [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".csv"]


def random_folder(rng, folder):
    """The documents of each data file by its name, and whether any file is a cause for doubt."""
    endings = rng.choice([[".txt"], RECORDS, RECORDS, list(WRITERS)])
    folders, stems = rng.choice([(FOLDERS, STEMS), (FOLDERS[:5], STEMS), (FOLDERS[:5], STEMS[:4])])
    documents = {}
    for number in range(rng.randint(1, 6)):
        ending = rng.choice(endings)
        name = f"{rng.choice(folders) if number else ''}{rng.choice(stems)}{number}{ending}"
        count = 1 if ending == ".txt" else 3
        documents[name] = [f"{name} {at} " + "word " * 60 + "end" for at in range(count)]
        save(folder / name, WRITERS[ending](documents[name]))
    for name in rng.sample(NOT_DATA, rng.randint(0, 3)):
        save(folder / rng.choice(FOLDERS[:5]) / name, b"no data")
    has_doubt, name = len(endings) > len(RECORDS), next(iter(documents))
    if rng.random() < 0.3:
        rng.choice([os.link, os.symlink])(folder / name, folder / f"z-{name}")
        documents[f"z-{name}"] = documents[name]
    elif rng.random() < 0.15 and name.endswith(tuple(RECORDS)):
        ending = rng.choice([it for it in RECORDS if not name.endswith(it)])
        save(folder / f"copy-{name}{ending}", WRITERS[ending](documents[name]))
        documents[f"copy-{name}{ending}"], has_doubt = documents[name], True
    return documents, has_doubt


@pytest.mark.parametrize("seed", range(4))
def test_random_folders_balance(tmp_path, seed):
    rng, outcomes = random.Random(seed), collections.Counter()
    for case in range(40):
        folder = tmp_path / str(case)
        documents, has_doubt = random_folder(rng, folder)
        settings = rng.choice([{}, {}, {"split": "train"}, {"split": "all"}])
        data = rng.choice([folder, folder, folder / "**"])
        real = [name for name in documents if "_temporary" not in name]
        held_out = {name for name in real if HELD_OUT.search(name)}
        is_plain = all(bool(TRAINING.search(name)) != (name in held_out) for name in real)
        try:
            found = read(data, **settings)
        except (DataError, SettingsError) as error:
            assert re.search("set (split|format|keep_duplicates)|a glob", str(error))
            is_settled = settings.get("split") == "all" or not held_out
            is_settled |= is_plain and held_out != set(real)
            assert has_doubt or not is_settled, f"ordinary data was refused: {error}"
            outcomes["refused"] += 1
            continue

        report = inspect(data, **settings)
        taken = [os.path.relpath(file["path"], folder) for file in report["files"]]
        left = [os.path.relpath(path, folder) for path in report["files_passed_over"]]
        there = [str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file()]
        assert sorted(taken + left) == sorted(there)
        assert found == sorted({text for name in taken for text in documents[name]})
        if settings.get("split") != "all" and held_out != set(real):
            assert not held_out.intersection(taken)
        for name, rule in zip(left, report["passed_over_as"], strict=True):
            holds = {
                "not-data": name not in documents,
                "other-split": name in held_out and settings.get("split") != "all",
                "spark-attempt": "_temporary" in name,
                "link": any(os.path.samefile(folder / name, folder / it) for it in taken),
                "note": name.endswith(".txt")
                and 10 * (folder / name).stat().st_size
                < sum(map(os.path.getsize, (folder / it for it in documents))),
            }
            assert holds[rule], f"{name} was left out as {rule}"
            outcomes[rule] += 1
        outcomes["read"] += 1
    assert outcomes["read"] >= 15 and outcomes["refused"] and outcomes["other-split"], outcomes

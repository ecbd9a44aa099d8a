"""A wrong setting gives one error that names it, before anything is read."""

import re

import numpy as np
import pytest
import support

import batchring
from batchring import SettingsError, _settings

WEIGHTED = [{"path": "a", "weight": 1}, {"path": "b", "weight": 2}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seqlen": 8}, 'did you mean "seq_len"'),
        ({"batch_size": 8}, 'did you mean "micro_batch_size"'),
        ({"colour": 8}, "the settings are data, "),
        ({"data": []}, "data is missing"),
        ({"data": 7}, "data must be a path"),
        ({"data": [{"file": "a"}]}, 'unknown key "file"'),
        ({"data": [WEIGHTED[0], "b"], "repeat": True}, "has no weight"),
        ({"data": [{"path": "a", "weight": 0}], "repeat": True}, "every weight is 0"),
        ({"data": WEIGHTED}, "set repeat to true, or give epoch_tokens"),
        ({"tokenizer": object()}, "tokenizer: a object cannot be used"),
        ({"seq_len": None}, "seq_len is missing"),
        ({"seq_len": 0}, "seq_len must be a whole number from 1"),
        ({"seq_len": 1.5}, "not 1.5"),
        ({"seq_len": "16"}, 'not "16"'),
        ({"seq_len": 2**70}, "seq_len must be"),
        ({"seq_len": float("nan")}, "seq_len"),
        ({"seq_len": 2**24, "micro_batch_size": 200}, "lower micro_batch_size"),
        ({"seq_len": 2**24, "micro_batch_size": 100}, "a ring's limit is 8192 MiB"),
        ({"micro_batch_size": None}, "micro_batch_size is missing"),
        ({"micro_batch_size": -1}, "micro_batch_size must be"),
        ({"packing": "bestfit"}, '"best-fit", "concat", "pad", "crop"'),
        ({"packing": "crop", "overflow": "drop"}, "leave overflow out"),
        ({"overlap": 16}, "overlap must be a whole number from 0 to 15"),
        ({"overlap": 2, "overflow": "truncate"}, "overlap applies to split documents"),
        ({"shuffle": "no"}, "shuffle must be true or false"),
        ({"workers": 0}, "workers must be"),
        ({"eos": 10**6}, "outside the 20000 ids"),
        ({"alignment": 5}, "must be a multiple of alignment 5"),
        ({"max_segments": 0}, "max_segments must be a whole number from 1"),
        ({"max_segments": 1}, "max_segments 1 must be at least micro_batch_size 2"),
        ({"fields": ["input_id"]}, 'unknown value "input_id"'),
        ({"fields": []}, "one or more field names"),
        ({"rank": 2, "world_size": 2}, "rank 2 must be below world_size 2"),
        ({"world_size": 2}, "give rank and world_size together"),
        ({"global_batch_size": 3}, "must be a multiple of micro_batch_size x world_size"),
        ({"global_batch_size": 2, "global_batch_tokens": 9}, "not both"),
        ({"cp_rank": 0, "cp_size": 3}, "must be a multiple of 2 x cp_size = 6"),
        ({"cp_rank": 0, "cp_size": 2, "fields": ["labels"]}, 'ask for "shift_labels"'),
        ({"slots": 1}, "slots must be"),
        ({"timeout_s": 0}, "timeout_s must be a number above 0"),
        ({"device": "tpu"}, "device must be"),
        ({"expand_on": "trainer-gpu"}, 'needs device "cuda"'),
        ({"mask_dtype": "int32"}, 'mask_dtype must be "bool", '),
        ({"fields": ["dense_mask"], "mask_dtype": "bfloat16"}, "NumPy has no bfloat16"),
        ({"sliding_window": 8}, "sliding_window shapes the masks alone"),
        ({"cp_rank": 0, "cp_size": 2, "fields": ["block_mask"]}, "cannot go with cp_size"),
        ({"seq_len": 2**16, "fields": ["dense_mask"]}, 'alone has 8192 MiB. Use "block_mask"'),
    ],
)
def test_a_wrong_setting_is_named(numbered, settings, message):
    job, _ = numbered([4])
    with pytest.raises(SettingsError, match=re.escape(message)):
        batchring.Loader(**job | settings)


def test_values_may_come_as_programs_have_them(numbered):
    job, _ = numbered([4] * 9)
    as_found = {
        "data": job["data"].parent.glob("*.jsonl"),
        "seq_len": np.int64(16),
        "shuffle_tokens": 2.0**24,
        "fields": tuple(support.ALL_FIELDS),
        "pad_id": None,
    }
    assert support.read_digests(job | as_found) == support.read_digests(job)


def test_the_types_and_the_manual_have_every_setting(numbered):
    with pytest.raises(SettingsError) as raised:
        batchring.Loader(**numbered([4], colour=1)[0])
    names = set(str(raised.value).partition("the settings are ")[2].split(", "))
    assert {"data", *_settings.Settings.__annotations__} == names

    manual = (support.ROOT / "docs" / "settings.md").read_text()
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == names

"""The jobs of the older dataset interfaces, built by the kernels on the stand-in driver."""

import pytest
import support

JOBS = {
    "token budget": {"packing": "pad", "overflow": "truncate", "global_batch_tokens": 50},
    "cropped ids": {"packing": "crop", "format": "ids", "tokenizer": None},
    "overlapping chunks": {"packing": "pad", "overlap": 3},
}


@pytest.mark.parametrize("settings", JOBS.values(), ids=JOBS)
def test_the_kernels_give_the_batches_of_the_cpu(numbered, train, settings):
    job, documents = numbered(support.random_lengths(0, 30, 40), **settings)
    if settings.get("format") == "ids":
        job["data"].write_text("".join(" ".join(map(str, ids)) + "\n" for ids in documents))
    done = train(job, device="cuda", expand_on="daemon-gpu")
    assert len(done.expected) >= 15
    assert done.saw == b"".join(done.expected)

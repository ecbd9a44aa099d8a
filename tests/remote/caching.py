"""Runs with a cache, and what they leave in it."""

import itertools

import support
from corpora import JOB

# Each run gets another `cache_bytes`, and so a daemon of its own.
ROOMY = itertools.count(1 << 40)


def entries(cache):
    return sorted(cache.glob("batchring-cache/?/" + "?" * 32))


def read(data, **settings):
    """All that a run shows of its stream, and its stats."""
    if "cache" in settings:
        settings.setdefault("cache_bytes", next(ROOMY))
    with support.open_loader(JOB | {"data": data}, **settings) as loader:
        seen = [(support.digest(batch), loader.state_dict()) for batch in loader]
        stats = loader.stats()
        return [seen, stats["read"], stats["fingerprint"]], stats


def check(cache, data, cache_bytes=None, **settings):
    """Reads with the cache, and compares that with a run without. Returns the cache's counts."""
    found, stats = read(data, cache=cache, cache_bytes=cache_bytes or next(ROOMY), **settings)
    assert found == read(data, **settings)[0]
    return stats["cache"]

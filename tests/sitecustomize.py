"""Every Python process that a test starts runs this first, as conftest.py sets PYTHONPATH."""

import gc

# A fifth of the time that importing torch and transformers takes would go to the collector.
gc.set_threshold(200_000)

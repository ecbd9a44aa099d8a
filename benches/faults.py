"""The tests' run of random kills and stalls, and their watch for leaks, at full size."""

import runpy

from common import ROOT

runpy.run_path(str(ROOT / "tests" / "chaos.py"), run_name="__main__")

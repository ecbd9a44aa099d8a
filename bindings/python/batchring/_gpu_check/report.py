"""The check's results, each printed as it comes, as a line of text or of JSON."""

import contextlib
import json
import time
import traceback
from collections.abc import Callable, Iterator

import torch

from .._errors import SettingsError

# No measurement starts later than this after the first, so that all end within two minutes.
LAST_START_S = 85


class UnavailableError(Exception):
    """This machine lacks what a check or a measurement needs."""


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json, self._failures = as_json, 0
        self._started = self._timing_began = time.monotonic()

    def add(self, status: str, name: str, text: str = "", **values: object) -> None:
        self._failures += status == "failed"
        if self._as_json:
            at_s = round(time.monotonic() - self._started, 1)
            line = json.dumps({"status": status, "name": name, "text": text, "at_s": at_s} | values)
        else:
            label = status.upper() if status in ("failed", "missed") else status
            line = f"{label:8} {name}{': ' * bool(text)}{text}"
        print(line, flush=True)

    def hold(self, name: str, text: str, goal: str, is_met: bool, **values: object) -> None:
        """A figure beside its goal."""
        self.add("met" if is_met else "missed", name, f"{text} (goal: {goal})", **values)

    def check(self, name: str, run: Callable[..., None], *arguments: object) -> None:
        """A check passes unless it raises."""
        with self._attempt(name, UnavailableError):
            run(*arguments)
            self.add("ok", name)

    def begin_timing(self) -> None:
        self._timing_began = time.monotonic()
        seconds = self._timing_began - self._started
        self.add("info", "correctness", f"{self._failures} failed, in {seconds:.0f} s")

    def measure(self, name: str, run: Callable[..., None], *arguments: object) -> None:
        """`run` gets this report and `name` first, and adds its own figures."""
        # A small card has no room for the largest shapes, in torch or in a reader's budget.
        with self._attempt(name, UnavailableError, torch.cuda.OutOfMemoryError, SettingsError):
            if time.monotonic() - self._timing_began > LAST_START_S:
                raise UnavailableError("the time is up")
            torch.cuda.empty_cache()
            run(self, name, *arguments)

    def end(self) -> int:
        text = f"{self._failures} checks failed" if self._failures else "no check failed"
        self.add("info", "result", text, failures=self._failures)
        return int(self._failures > 0)

    @contextlib.contextmanager
    def _attempt(self, name: str, *excuses: type[Exception]) -> Iterator[None]:
        """Reports an error of the `excuses` as a skip, and any other as a failure."""
        try:
            yield
        except excuses as lack:
            self.add("skipped", name, str(lack).partition("\n")[0])
        except Exception as error:
            traceback.print_exc()
            self.add("failed", name, f"{type(error).__name__}: {error}".partition("\n")[0])

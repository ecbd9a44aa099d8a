"""A loader's position in a Trainer's state and checkpoints, and the length of its run."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from .._errors import StateError
from .._loader import Loader
from .._trainers import job_settings

# Where a checkpoint's trainer_state.json has the loader's state, among `stateful_callbacks`, and
# the one that the run began with, from which its length is counted.
_STATE_KEY, _START_KEY = "batchring.Loader", "batchring.Loader.start"
_BEGINNING = 0, 0


class _Start(NamedTuple):
    """Where a call of `train` starts, the Trainer's steps until then, and where its run began."""

    state: dict[str, Any]
    steps_before: int
    first_state: dict[str, Any]


def _place(state: dict[str, Any]) -> tuple[int, int]:
    return state["epoch"], state["step"]


class Progress(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's position in the Trainer's state, so that the two are saved as one."""

    def __init__(self, loader: Loader, replan: bool) -> None:
        self.loader, self.replan = loader, replan
        self.own_start = self._position()
        self.start = _Start(self.own_start, 0, self.own_start)
        self.steps_by_epoch: dict[int, int] = {}

    def _position(self) -> dict[str, Any]:
        state, is_moved = self.loader.state_dict(), self.loader._is_moved
        if state["step"] > 0:
            # A loader that has given its epoch's last batch starts a new run in the next epoch.
            if next(self.loader, None) is None:
                state = self.loader.state_dict()
            self.loader.load_state_dict(state)
            self.loader._is_moved = is_moved
        return state

    def prepare(self, checkpoint: Path | None, ignores_position: bool) -> None:
        """Chooses where `train` starts. A checkpoint's state is replanned here, and only here."""
        moved_to = _place(self.loader.state_dict()) if self.loader._is_moved else _BEGINNING
        if self.loader._is_moved:
            self.own_start = self._position()
        start = _Start(self.own_start, 0, self.own_start)
        file = checkpoint and checkpoint / "trainer_state.json"
        saved = json.loads(file.read_text()) if file and file.exists() else {}
        states = saved.get("stateful_callbacks", {})
        first = states.get(_START_KEY, self.own_start)
        if _STATE_KEY in states and not ignores_position:
            is_as_begun = _place(self.own_start) == _place(
                states.get(_START_KEY, states[_STATE_KEY])
            )
            if not is_as_begun and moved_to not in (_BEGINNING, _place(states[_STATE_KEY])):
                raise StateError(
                    f"the loader was moved to step {moved_to[1]} of epoch {moved_to[0]}, and the "
                    "checkpoint would move it back to its own position: leave the loader unmoved, "
                    "or set ignore_data_skip=True to go on from where it is"
                )
            self.loader.load_state_dict(states[_STATE_KEY], replan=self.replan)
            start = _Start(self.loader.state_dict(), saved["global_step"], first)
        elif _STATE_KEY in states and moved_to != _BEGINNING:
            # The run goes on, so its length still counts from where it began.
            start = _Start(self.own_start, saved["global_step"], first)
        if start != self.start:
            # Another stream version, or a replan, gives the epochs other lengths.
            self.start, self.steps_by_epoch = start, {}

    def count_steps(self, epochs: float) -> int:
        """The steps in a run of that many epochs. Each is packed anew, so each is counted."""
        state, first_epoch, total = self.start.state, self.start.first_state["epoch"], 0
        self.loader.load_state_dict(state)
        if self.loader._has_limits and job_settings(self.loader)["epoch_tokens"] is None:
            # The stream ends with the epoch that it is in.
            epochs = min(epochs, state["epoch"] - first_epoch + 1)
        for epoch in range(state["epoch"], first_epoch + math.ceil(epochs)):
            if epoch not in self.steps_by_epoch:
                self.loader.set_epoch(epoch)
                self.steps_by_epoch[epoch] = self.loader.count_steps()
            total += math.ceil(self.steps_by_epoch[epoch] * min(first_epoch + epochs - epoch, 1))
        return self.start.steps_before + max(total - int(state["step"]), 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_resumed = state.global_step > 0 and not args.ignore_data_skip
        if is_resumed and _STATE_KEY not in state.stateful_callbacks:
            raise StateError(
                "this checkpoint has no loader's state, so its position in the data is unknown: "
                "set ignore_data_skip=True to go on from where the loader is"
            )
        state.stateful_callbacks[_STATE_KEY] = self.start.state
        state.stateful_callbacks[_START_KEY] = self.start.first_state
        self.loader.load_state_dict(self.start.state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = state.stateful_callbacks[_STATE_KEY] = self.loader._state()
        epoch_steps = self.steps_by_epoch.get(saved["epoch"], math.inf)
        state.epoch = saved["epoch"] + saved["step"] / epoch_steps

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.loader._stays_at_end()

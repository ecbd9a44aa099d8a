"""Refuses trainers that take a batch before they have trained on the last.

A state that is saved behind such a trainer lies past a batch that was never trained on. They ask
for nothing but an iterator, so only the calls that lead to a take can tell of them.
"""

import sys
from types import FrameType

from ._errors import SettingsError

_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")


def check_callers() -> None:
    if sys.modules.keys().isdisjoint((_ACCELERATE, *_LIGHTNING)):
        return
    frame: FrameType | None = sys._getframe()
    is_fetched = False
    # The DataModule keeps a state for each batch that Lightning holds.
    while frame and (module := frame.f_globals.get("__name__")) != "batchring.lightning":
        if module == _ACCELERATE:
            raise SettingsError(
                "this loader is read through a DataLoader that accelerate has prepared, which "
                "reads a batch ahead, so that a resume loses it, and shares the batches out among "
                "the ranks a second time: loop over the Loader itself, with no wrapper, or give "
                "it to batchring.hf.Trainer"
            )
        is_fetched |= module in _LIGHTNING
        # `validate`, `test` and `predict` save no state, and read a loader from its start.
        if is_fetched and frame.f_code.co_name == "_fit_impl":
            raise SettingsError(
                "Lightning's fit reads a batch ahead of its checkpoints, so each resume would lose "
                "one, and it does not start a validation loader anew: give it "
                "batchring.lightning.DataModule(lambda: batchring.Loader(...))"
            )
        frame = frame.f_back

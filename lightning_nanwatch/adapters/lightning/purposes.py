"""The places where Lightning makes a collective for the user, and what to do if only some ranks get there."""

from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType

from lightning_nanwatch.records.purpose import Purpose
from lightning_nanwatch.records.user_code import FRAMEWORK, distance

_MONITOR = "log the value that it monitors on every rank, with sync_dist=True, and give every rank the same callbacks"
_EVERY_RANK = "do that on every rank, and not under is_global_zero or rank_zero_only"
_BY_FUNCTION = {
    "_broadcast_sigterm_tensor": Purpose("Lightning's check for SIGTERM at the start of a batch", is_routine=True),
    "_sigterm_notifier_fn": Purpose("Lightning's handler of SIGTERM", is_routine=True, ends_run=True),
    "save_checkpoint": Purpose(
        "trainer.save_checkpoint", "call it on every rank; Lightning writes the file only on rank 0", is_feature=True
    ),
    "log_dir": Purpose("trainer.log_dir", f"reading it is a broadcast, so {_EVERY_RANK}", is_feature=True),
    "callback_metrics": Purpose("trainer.callback_metrics", f"reading it syncs, so {_EVERY_RANK}", is_feature=True),
}
_BY_FILE = {
    "model_checkpoint": Purpose("ModelCheckpoint", _MONITOR, is_feature=True),
    "early_stopping": Purpose("EarlyStopping", _MONITOR, is_feature=True),
    "timer": Purpose("the timer of max_time", "give every rank the same max_time", is_feature=True),
    "progress_bar": Purpose("the progress bar", is_feature=True),
}
_START = Purpose("the start of a trainer's call", "call fit, validate, test and predict on every rank")


def _log_dir(frame: FrameType) -> Purpose:
    """Lightning reads it itself as a call starts."""
    is_start = frame.f_back is not None and frame.f_back.f_code.co_name == "__setup_profiler"
    return _START if is_start else _BY_FUNCTION["log_dir"]


def _logged_key(frame: FrameType) -> Purpose:
    key = frame.f_locals["self"].meta.name
    remedy = (
        "log the same keys in the same order on every rank, and with on_step=True for equally many batches. For a "
        "value that only rank 0 has, pass rank_zero_only=True in place of sync_dist=True"
    )
    return Purpose(f"the logged key {key!r}", remedy, key=key)


def purpose_reader(code: CodeType) -> Callable[[FrameType], Purpose] | None:
    path = Path(code.co_filename)
    if not {"lightning", "pytorch_lightning"} & set(path.parts[-6:]) or distance(code.co_filename) != FRAMEWORK:
        return None
    if path.stem == "result" and code.co_name in ("update", "compute"):
        return _logged_key
    if (path.stem, code.co_name) == ("trainer", "log_dir"):
        return _log_dir
    is_of_loop = path.stem in ("trainer", "training_epoch_loop", "signal_connector")
    purpose = _BY_FUNCTION.get(code.co_name) if is_of_loop else None
    purpose = purpose or _BY_FILE.get(path.stem)
    return None if purpose is None else lambda _: purpose

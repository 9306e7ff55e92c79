"""Opens a callback that an earlier release has pickled, as into a checkpoint's hyperparameters."""

from dataclasses import replace
from typing import Any

from lightning_nanwatch.records.options import NAMES, Options

_FORMER_STATE = {*NAMES, "rules", "_own_parts", "_guard", "_resumed", "_session"}


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return today's state. The options were spread over several objects, and a ``NanWatch`` held its parts."""
    values: dict[str, Any] = state | {name: sorted(kinds) for name, kinds in vars(state["rules"]).items()}
    if guard := state.get("settings"):
        values |= vars(guard)
        values["snapshot_every_n_steps"] = guard.rollback.every_n_steps
        values["max_rollbacks"] = guard.rollback.retries
        values["diagnose"] = guard.diagnosis.enabled
        values["diagnosis_timeout"] = guard.diagnosis.seconds
        values["max_bundles"] = guard.diagnosis.max_bundles
    defaults = vars(Options())
    for part in state.get("_own_parts", ()):
        own = replace(part.settings, every_n_steps=None, sync_batchnorm=part.syncs_batchnorm)
        values |= {name: value for name, value in vars(own).items() if value != defaults[name]}
    options = Options(**{name: values[name] for name in NAMES & values.keys()})
    return {name: value for name, value in state.items() if name not in _FORMER_STATE} | {"settings": options}

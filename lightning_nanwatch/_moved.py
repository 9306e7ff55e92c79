"""Keeps importable the module paths that stored files and users' programs may hold, although their contents have moved.

A checkpoint holds such paths if a callback was pickled into it, for example as a hyperparameter.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

#: For each former module, the present home of each name that is kept.
MOVED = {
    "policy.responder": {"Rules": "engine.settings"},
    "policy.rollback": {"RollbackSettings": "engine.settings"},
    "policy.nonfinite": {"GuardSettings": "checks.nonfinite.settings"},
    "policy.inquest": {"DiagnosisSettings": "engine.settings"},
    "diagnosis.parity": {"check_parity": "parity.comparison"},
    "diagnosis.parity_report": dict.fromkeys(("ParityReport", "ParityError"), "parity.report"),
    "diagnosis.offline": dict.fromkeys(("ReplayReport", "replay_bundle"), "adapters.offline_replay"),
    "checks.scatter": dict.fromkeys(("ScatterFinding", "check_scatter"), "parity.scatter"),
    "hardware.device_probes": {"short_test": "doctor.device_probes"},
    **{package: {} for package in ("policy", "diagnosis", "hardware")},
}


def _load(former: str, name: str) -> object:
    if name not in MOVED[former]:
        raise AttributeError(f"module '{__package__}.{former}' has no attribute {name!r}")
    return getattr(import_module(f"{__package__}.{MOVED[former][name]}"), name)


for _former in MOVED:
    _module = sys.modules[f"{__package__}.{_former}"] = ModuleType(f"{__package__}.{_former}")
    vars(_module)["__getattr__"] = partial(_load, _former)

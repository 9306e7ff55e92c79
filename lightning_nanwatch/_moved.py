"""Stands in for the classes that hold the options of a callback which an earlier release has pickled."""

import sys
from types import ModuleType, SimpleNamespace

_FORMER_CLASSES = {
    "policy": [],
    "policy.responder": ["Rules"],
    "policy.rollback": ["RollbackSettings"],
    "policy.nonfinite": ["GuardSettings"],
    "policy.inquest": ["DiagnosisSettings"],
    "engine.settings": ["Rules", "RollbackSettings", "DiagnosisSettings"],
    "checks.nonfinite.settings": ["GuardSettings"],
}

for _name, _classes in _FORMER_CLASSES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(dict.fromkeys(_classes, SimpleNamespace))

"""Lightning callbacks that name the rank, sample and line behind a multi-GPU NaN, divergence or hang.

Names load on first use, so importing the package imports neither torch nor Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_nanwatch import _moved  # noqa: F401

if TYPE_CHECKING:
    from lightning_nanwatch.adapters.guard import guard
    from lightning_nanwatch.adapters.offline_replay import replay_bundle
    from lightning_nanwatch.callbacks.batch_split_check import BatchSplitCheck
    from lightning_nanwatch.callbacks.device_check import DeviceCheck
    from lightning_nanwatch.callbacks.divergence_monitor import DivergenceMonitor
    from lightning_nanwatch.callbacks.finite_guard import FiniteGuard
    from lightning_nanwatch.callbacks.hang_watchdog import HangWatchdog
    from lightning_nanwatch.callbacks.nan_watch import NanWatch
    from lightning_nanwatch.callbacks.rank_curves import RankCurves
    from lightning_nanwatch.callbacks.replica_check import ReplicaCheck
    from lightning_nanwatch.callbacks.sync_batchnorm import SyncBatchNorm
    from lightning_nanwatch.parity.comparison import check_parity
    from lightning_nanwatch.parity.differences import ParityError
    from lightning_nanwatch.parity.scatter import check_scatter
    from lightning_nanwatch.records.incident import Incident, NanWatchError
    from lightning_nanwatch.records.incident_log import read_incidents

__version__ = "0.1.0"

__all__ = [
    "BatchSplitCheck",
    "DeviceCheck",
    "DivergenceMonitor",
    "FiniteGuard",
    "HangWatchdog",
    "Incident",
    "NanWatch",
    "NanWatchError",
    "ParityError",
    "RankCurves",
    "ReplicaCheck",
    "SyncBatchNorm",
    "check_parity",
    "check_scatter",
    "guard",
    "read_incidents",
    "replay_bundle",
]

_HOMES = {
    "BatchSplitCheck": "callbacks.batch_split_check",
    "DeviceCheck": "callbacks.device_check",
    "DivergenceMonitor": "callbacks.divergence_monitor",
    "FiniteGuard": "callbacks.finite_guard",
    "HangWatchdog": "callbacks.hang_watchdog",
    "Incident": "records.incident",
    "NanWatch": "callbacks.nan_watch",
    "NanWatchError": "records.incident",
    "ParityError": "parity.differences",
    "RankCurves": "callbacks.rank_curves",
    "ReplicaCheck": "callbacks.replica_check",
    "SyncBatchNorm": "callbacks.sync_batchnorm",
    "check_parity": "parity.comparison",
    "check_scatter": "parity.scatter",
    "guard": "adapters.guard",
    "read_incidents": "records.incident_log",
    "replay_bundle": "adapters.offline_replay",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""The user's choices that apply to all checks of a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.tally import Tally

Diagnose = bool | Literal["always"]


@dataclass(frozen=True)
class Rules:
    """The kinds of incident that the user has silenced or made fatal."""

    silence: frozenset[str] = frozenset()
    fatal: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RollbackSettings:
    every_n_steps: int = 100
    retries: int = 5


@dataclass(frozen=True)
class DiagnosisSettings:
    enabled: Diagnose
    seconds: float
    max_bundles: int

    def reruns(self, has_failed: bool) -> bool:
        """Whether the user's code may run again. A step has failed if it is stopped, skipped or rolled back."""
        return self.enabled == "always" or (bool(self.enabled) and has_failed)

    @property
    def why_no_rerun(self) -> str:
        if self.enabled:
            return "the run goes on, so the step was not rerun"
        return "diagnose=False, so the step was not rerun"


@dataclass(frozen=True)
class Settings:
    rules: Rules
    severities: Mapping[str, str]  # This gives the usual severity of each kind of incident.
    dirpath: str | None
    rollback: RollbackSettings
    tally: Tally
    describe_sample: Callable[[Any, int], object] | None = None
    on_incident: Callable[[Incident], object] | None = None
    asks_for_curves: bool = False  # The user wants them written even if the loop has no logger.
    diagnosis: DiagnosisSettings = DiagnosisSettings(enabled=True, seconds=120.0, max_bundles=3)

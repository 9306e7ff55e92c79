"""The options of the non-finite check."""

from dataclasses import dataclass

from lightning_nanwatch.engine.settings import DiagnosisSettings, RollbackSettings


@dataclass(frozen=True)
class GuardSettings:
    on_nonfinite: str
    max_consecutive_skips: int
    max_skip_share: float
    diagnosis: DiagnosisSettings
    rollback: RollbackSettings
    checkpoint_on_stop: bool

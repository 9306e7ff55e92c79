"""Callbacks that print a scenario's result, from what the pack found in this run."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_nanwatch import Incident, NanWatch, NanWatchError, check_scatter, read_incidents

_SHOWN = ("Found", "Layer", "Before", "Buffers", "Cause", "Next")


class Verdict(Callback):
    """Prints a summary of each incident when a run ends, and whether the weights and buffers are still finite."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._earlier = 0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir  # This is a broadcast, so every rank must read it.
        default = Path(
            folder if folder and hasattr(trainer.logger, "log_dir") else trainer.default_root_dir, "nanwatch"
        )
        packs = [each for each in trainer.callbacks if isinstance(each, NanWatch)]  # type: ignore[attr-defined]
        self._folder = Path(packs[0].dirpath or default) if packs else None
        self._earlier = len(self._incidents())

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print(trainer, pl_module, "finished")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, NanWatchError):
            self._print(trainer, pl_module, "was stopped")

    def _incidents(self) -> list[Incident]:
        return read_incidents(self._folder) if self._folder is not None and self._folder.exists() else []

    def _print(self, trainer: Trainer, module: LightningModule, end: str) -> None:
        if not trainer.is_global_zero or self._folder is None:
            return
        incidents = self._incidents()[self._earlier :]
        lines = [line for each in incidents for line in _brief(each)] or ["no incident"]
        damaged = [name for name, value in module.state_dict().items() if not value.isfinite().all()]
        own_buffers = "".join(f", {name} included" for name, _ in module.named_buffers(recurse=False))
        state = f"not finite: {', '.join(damaged[:3])}" if damaged else f"all finite{own_buffers}"
        lines.append(f"rank 0's weights and buffers: {state}")
        heading = f"\nVerdict: the run {end} at step {trainer.global_step}."
        print(heading, *lines, sep="\n  ", flush=True)


def _brief(incident: Incident) -> list[str]:
    where = [" and ".join(f"rank {rank}" for rank in incident.ranks)] if incident.ranks else []
    where.append(f"{incident.stage} batch {incident.batch_idx}" if incident.batch_idx is not None else incident.stage)
    where += [f"in {incident.module}"] if incident.module else []
    where += ["step skipped"] if incident.action == "skip" else []
    headline = f"{incident.severity}, {incident.kind}: {incident.summary} ({'; '.join(where)})"
    rows = [(label, text) for label, text in incident.details.items() if label in _SHOWN]
    return [headline, *(f"  {label}: {' '.join(text.split())}" for label, text in rows)]


class ScatterPreview(Callback):
    """Prints what ``nn.DataParallel`` would do to the first batch, which DDP then trains on as it is.

    Args:
        devices: How many devices ``nn.DataParallel`` would have.
    """

    def __init__(self, devices: int = 2) -> None:
        self.devices = devices

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        if not trainer.is_global_zero or trainer.global_step:
            return
        findings = check_scatter(batch, self.devices)
        lines = [f"{each.path} {each.problem}" for each in findings] + list({each.remedy for each in findings})
        heading = f"check_scatter: what nn.DataParallel would do to this batch on {self.devices} devices"
        print(heading, *(lines or ["it splits well"]), sep="\n  ", end="\n\n", flush=True)

"""Lightning's loggers as destinations for the curves and the incidents. Replay bundles are never sent to one."""

import atexit
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from typing_extensions import override

from lightning_nanwatch.records.folders import Folders, in_log_folder, new_run
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.delivery import Destination, Points
from lightning_nanwatch.reporting.message import headline, where
from lightning_nanwatch.utils.patches import Patches

_WANDB_STEP = "trainer/global_step"


def _is(logger: object, name: str) -> bool:
    """Tell a logger by its class name, which is the same under each of Lightning's import paths."""
    return any(each.__name__ == name for each in type(logger).__mro__)


def folders_for(loggers: Sequence[Any], root: str) -> Folders:
    """Call this only on rank 0, because a logger picks its next free version when it is first asked."""
    if (board := next((each for each in loggers if _is(each, "TensorBoardLogger")), None)) is not None:
        return in_log_folder(str(board.log_dir), has_curves=True)
    if loggers and _is(loggers[0], "CSVLogger"):  # Its writer is opened first, as it warns of a folder with files.
        return in_log_folder(str(loggers[0].experiment.log_dir), has_curves=False)
    return new_run(root, is_asked_for=any(not _is(each, "DummyLogger") for each in loggers))


def destinations(loggers: Sequence[Any], patches: Patches) -> list[Destination]:
    def destination(logger: Any) -> Destination:
        if _is(logger, "WandbLogger"):
            return _Wandb(logger, patches)
        return _MLflow(logger) if _is(logger, "MLFlowLogger") else _Any(logger)

    return [destination(each) for each in loggers if not (_is(each, "TensorBoardLogger") or _is(each, "DummyLogger"))]


class _Any(Destination):
    takes_turns = True
    patience = 3.0

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self.name = type(logger).__name__
        if _is(logger, "CSVLogger"):  # It writes a local file, and loses rows if two threads use it at once.
            self.patience = 30.0

    @override
    def log(self, points: Points) -> None:
        for step, values in points:
            self._logger.log_metrics(metrics=values, step=step)


class _MLflow(Destination):
    """Each call is a request, so the points of several seconds go into one."""

    name = "MLflow"
    patience = 0.0
    interval = 5.0

    def __init__(self, logger: Any) -> None:
        self._client = logger.experiment
        self._run = logger.run_id
        self._incidents = 0

    @override
    def log(self, points: Points) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(re.sub(r"[^\w/. -]", "", key), value, now, step)
            for step, each in points
            for key, value in each.items()
        ]
        for start in range(0, len(metrics), 1000):  # MLflow takes no more in one request.
            self._client.log_batch(self._run, metrics[start : start + 1000])

    @override
    def report(self, incident: Incident) -> None:
        self._incidents += 1
        self._client.set_tag(self._run, f"nanwatch.{incident.kind}", headline(incident))
        name = f"nanwatch/step_{incident.step}_{incident.kind}_{self._incidents}.txt"
        self._client.log_text(self._run, incident.message, name)


class _Wandb(Destination):
    """Adds its values to the row that is open, so that they take no step away from the user.

    W&B drops a row whose step is below its own counter, which each finished row raises. So we finish a row only after
    Lightning has, which shows that the user's code does not choose those steps. Until then our points wait.
    """

    name = "W&B"

    def __init__(self, logger: Any, patches: Patches) -> None:
        self._run = logger.experiment
        self._run.define_metric("nanwatch/*", step_metric="nanwatch/step")
        self._waiting: deque[tuple[int, dict[str, float]]] = deque(maxlen=10_000)
        self._open_step: int | None = None  # The open row holds our values of this step.
        self._highest_step = 0
        self._counts_itself = False
        self._rows: list[list[object]] = []
        patches.wrap(logger, "log_metrics", self._lightning_logs)

    def _lightning_logs(self, original: Callable[..., None], metrics: Any, step: int | None = None) -> None:
        if self._open_step not in (None, step):
            self._finish_row()
        original(metrics=metrics, step=step)
        self._open_step = None
        self._counts_itself = True
        self._highest_step = max(self._highest_step, step or 0)

    def _finish_row(self) -> None:
        self._run.log({})
        self._open_step = None

    @override
    def log(self, points: Points) -> None:
        self._waiting += points
        while self._waiting and (self._counts_itself or self._open_step in (None, self._waiting[0][0])):
            step, values = self._waiting.popleft()
            if self._open_step not in (None, step):
                self._finish_row()
            axes = {"nanwatch/step": step} | ({_WANDB_STEP: step} if step >= self._highest_step else {})
            self._run.log(values | axes, commit=False)
            self._open_step = step
            self._highest_step = max(self._highest_step, step)

    @override
    def report(self, incident: Incident) -> None:
        import wandb

        fields = ("step", "kind", "severity", "cause", "source", "action", "message")
        self._rows.append([str(incident.ranks), *(str(getattr(incident, name)) for name in fields)])
        self._run.log({"nanwatch/incidents": wandb.Table(["ranks", *fields], list(self._rows))}, commit=False)
        if incident.severity != "note" or incident.action == "raise":
            text = re.sub("[`<>]", "'", f"{headline(incident)}\n{where(incident)}")  # An alert may be shown in a chat.
            level = "ERROR" if incident.action == "raise" else "WARN"
            self._run.alert(f"NanWatch: {incident.kind} ({incident.action})", f"```\n{text}\n```", level)
        if incident.action == "raise":
            self._flush()

    @override
    def close(self) -> None:
        if self._counts_itself or not self._waiting or not self._run.step:
            return self._flush()
        # The user's code may go on to log at steps of its own choice, so our points wait until W&B's run finishes.
        Patches().wrap(self._run, "finish", self._finish)
        atexit.register(self._finish, lambda: None)

    def _finish(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with suppress(Exception):  # The run may have been finished in another way.
            self._flush()
        original(*args, **kwargs)

    def _flush(self) -> None:
        self._counts_itself = True
        self.log([])

"""Sends each rank's values to rank 0, in the table during training and through the mailbox otherwise."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_nanwatch.capture.events import (
    BatchEnded,
    BatchStarted,
    EpochEnded,
    EpochStarted,
    EvaluationBatchEnded,
    EvaluationBatchesEnded,
    EvaluationBatchStarted,
    EvaluationEnded,
    EvaluationStarted,
    HeartbeatCame,
    IncidentWritten,
    LoopEnded,
    RowLeaving,
    TableArrived,
    UpdateQueued,
    on_event,
)
from lightning_nanwatch.capture.loop import LoggedValues
from lightning_nanwatch.capture.step import Step
from lightning_nanwatch.checks.curves.metrics import Means
from lightning_nanwatch.checks.curves.own_values import OwnPoint, OwnValues, few
from lightning_nanwatch.checks.curves.tracked import Tracked
from lightning_nanwatch.comm.exchange import Row
from lightning_nanwatch.engine.capabilities import Dashboards
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.progress import Progress
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.reporting.curves import Curves, Point, Values
from lightning_nanwatch.reporting.delivery import Delivery
from lightning_nanwatch.utils.batches import UnreadableBatchError, batch_size, leaves

_TAGS = {"train_loss": "loss"} | {name: name for name in ("grad_norm", "batch_size", "step_time", "data_wait")}
_LOSS_KEY = re.compile(r"((val|valid|validation|test)[\W_]?)?loss([\W_](val|valid|validation|test))?", re.IGNORECASE)
_EPOCH = "the epoch's curves"
_EVALUATION = "the evaluation's curves"
_LAST_LOSS = "the last step's loss"


def _by_tag(results: dict[int, dict[str, float]], world_size: int) -> Values:
    tags = dict.fromkeys(tag for each in results.values() for tag in each)
    rows = [results.get(rank, {}) for rank in range(world_size)]
    return {tag: np.ma.array([r.get(tag, 0.0) for r in rows], mask=[tag not in r for r in rows]) for tag in tags}


class CurveCollector(Check):
    requires = (Dashboards,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        group = self.group
        model = self.loop.model
        self._names = names = context.options.track
        self._dashboards = self.loop.get(Dashboards)

        values = [*(f"logged/{name}" for name in names), *(["returned"] if self._manual else [])]
        self.columns = (*values, *(f"has {name}" for name in values))
        may_rerun = context.reruns(has_failed=False)
        self._training = Tracked(names, model, self.group.device, may_rerun)
        self._evaluation = Tracked(names, model, self.group.device, may_rerun)
        self._losses = Means()
        self._logged_losses: dict[str, Tensor] = {}
        self._weight = 1
        self._loader = 0
        self._returned: Tensor | None = None
        self._awaiting_loss: Point | None = None
        # This is the latest point with its step, its series and the number of exchanges that it covers.
        self._latest: tuple[Step, int, Point, int] | None = None
        for topic in (_EPOCH, _EVALUATION, _LAST_LOSS):
            group.mailbox.subscribe(topic, self._write_results)
        self._own = OwnValues(context) if self.loop.stage == "fit" else None
        self._own_at: tuple[int, int] | None = None  # These are the step and the series of its latest point.
        self._awaits_peers = False
        self._undrawn: TableArrived | None = None
        self._is_due = False  # This and the next are as they were when the latest row left.
        self._loggers_step = 0
        self._curves: Curves | None = None
        self._others: list[Delivery] = []
        self._unsent: tuple[int, Point] | None = None  # This is the latest point, with the loggers' step for it.
        if group.rank == 0:
            folders = self.responder.folders
            self._curves = Curves(
                folders.curves, group.world_size, context.options.max_rank_runs, not (folders.is_asked_for or names)
            )
            with group.errors.tolerated("connect to the other loggers"):
                self._others = list(map(Delivery, self._dashboards.other_loggers()))
        if (logged := self.loop.find(LoggedValues)) is not None:
            logged.listen(self._logged_in_evaluation, in_training=False)
            if names and self.loop.stage == "fit":
                logged.listen(self._logged_in_training, in_training=True)

    @property
    def _manual(self) -> bool:
        return not self.loop.style.automatic

    def _logged_in_training(self, name: str, value: object, size: int | None) -> None:
        self._training.logged(name, value, size or self._weight)

    def _logged_in_evaluation(self, name: str, value: object, size: int | None) -> None:
        self._evaluation.logged(name, value, size or self._weight, self._suffix)
        if isinstance(value, Tensor) and "loss" in name.lower():
            self._logged_losses[name] = value.detach().clone()

    @property
    def _suffix(self) -> str:
        return f"/dataloader_idx_{self._loader}" if self._loader else ""

    @on_event
    def _epoch_start(self, event: EpochStarted) -> None:
        self._training.begin()

    @on_event
    def _batch_start(self, event: BatchStarted) -> None:
        self._weight = event.step.micro_batches[-1].size or 1

    @on_event
    def _batch_end(self, event: BatchEnded) -> None:
        self._returned = event.loss if self._manual else None

    @override
    def measure(self, step: Step, row: Row) -> None:
        values = {}
        if self._names:
            tracked = self._training.step_values(with_metrics=self._dashboards.is_due())
            values = {f"logged/{name}": value for name, value in tracked.items() if name in self._training.names}
        if self._returned is not None:
            values["returned"] = self._returned
            self._returned = None
        for name, value in values.items():
            row[name] = value.to(self.group.device, non_blocking=True)
            row[f"has {name}"] = 1

    @on_event
    def _note_rates(self, event: RowLeaving) -> None:
        self._is_due = self._dashboards.is_due()
        self._loggers_step = self._dashboards.step()
        if self._own is not None and self._is_due:
            self._own.note_rates(event.step, event.local)

    def _add_own_values(self, event: TableArrived, loggers_step: int) -> None:
        step = event.step
        if self._own is not None and self._own_at != (step.number, step.series):
            self._own_at = step.number, step.series
            if (point := self._own.send(step, loggers_step, event.local)) is not None:
                self._write_own(0, point)
                self._awaits_peers = True

    def _fetch_own_values(self) -> None:
        if self._own is not None and self._curves is not None and self._awaits_peers:
            self._awaits_peers = False
            for rank, point in self._own.fetch(self._curves.ranks):
                self._write_own(rank, point)

    def _write_own(self, rank: int, point: OwnPoint) -> None:
        assert self._curves is not None
        step, loggers_step, values = point
        self._curves.write_own(rank, step, values)
        for other in self._others:
            other.add(loggers_step, {f"{tag}/rank_{rank}": value for tag, value in few(values).items()})

    @on_event
    def _take_table(self, event: TableArrived) -> None:
        self._undrawn = event

    @on_event
    def _add_point(self, event: UpdateQueued) -> None:
        if (arrived := self._undrawn) is None:
            return
        self._undrawn = None
        self._fetch_own_values()
        if not arrived.table.low("dropped"):
            self._draw(arrived.step, arrived.table)
            if self._is_due:
                self._add_own_values(arrived, self._loggers_step)
        for other in self._others:
            other.send()

    @on_event
    def _recorded(self, event: IncidentWritten) -> None:
        if self._curves is not None:
            lead_up = self.context.layers.take_lead_up(event.incident) if self._own is not None else None
            self._curves.add_incident(event.incident, lead_up)
        self._pass_on_latest(even_if_unwanted=event.incident.severity != "note")
        for other in self._others:
            other.report(event.incident)

    def _draw(self, step: Step, table: Table) -> None:
        if self._curves is None:
            return
        suffix = f"/optimizer_{step.series}" if step.series else ""
        values = {tag + suffix: table[column] for tag, column in _TAGS.items()}
        for name in self.columns[: len(self.columns) // 2]:
            if table.high(f"has {name}"):
                values[name] = np.ma.array(table[name], mask=table[f"has {name}"] == 0)
        self._amend_loss(values.pop("returned", None))
        if self._latest is not None and self._merge(step, values, suffix, *self._latest):
            return
        point = Point(step.number, values, self._is_due)
        self._latest = (step, step.series, point, 1)
        self._awaiting_loss = point if self._manual and not suffix else self._awaiting_loss
        self._curves.add_step(point)
        if self._others:
            self._pass_on_latest()
            self._unsent = self._loggers_step, point
            if point.wanted and not self._manual:  # Under manual optimization the point may still be added to.
                self._pass_on_latest()

    @on_event
    def _catch_up(self, event: HeartbeatCame) -> None:
        if self._curves is not None and self._latest is not None:
            step, _, point, _ = self._latest
            self._curves.catch_up(point if self._manual or not step.decided else None)

    def _pass_on_latest(self, even_if_unwanted: bool = False) -> None:
        unsent = self._unsent
        self._unsent = None
        if unsent is not None and (unsent[1].wanted or even_if_unwanted):
            self._pass_on(unsent[0], unsent[1].values)

    def _pass_on(self, step: int, values: Values) -> None:
        if self._curves is not None and self._others and (flat := self._curves.flat(values)):
            for other in self._others:
                other.add(step, dict(flat))

    def _merge(
        self, step: Step, values: Values, suffix: str, earlier: Step, series: int, point: Point, count: int
    ) -> bool:
        """Merge a further backward pass of the same update into its point, and return whether there was one.

        The point gets the total time of its backward passes. It gets their mean loss, or in an observed loop the sum.
        """
        if step is not earlier or (step.series, step.number) != (series, point.step):
            return False
        loss = "train_loss" + suffix
        if self.loop.style.is_observed:
            values[loss] = point.values[loss] + values[loss]
        else:
            values[loss] = (point.values[loss] * count + values[loss]) / (count + 1)
        values |= {tag: point.values[tag] + values[tag] for tag in ("step_time" + suffix, "data_wait" + suffix)}
        point.values = point.values | values
        self._latest = step, series, point, count + 1
        self._awaiting_loss = self._awaiting_loss if suffix else point
        return True

    def _amend_loss(self, returned: np.ndarray | None) -> None:
        """Fill in the last point's loss, which under manual optimization is returned only after the update."""
        if returned is not None and self._awaiting_loss is not None:
            self._awaiting_loss.values = self._awaiting_loss.values | {"train_loss": returned}
            self._awaiting_loss = None

    @on_event
    def _epoch_end(self, event: EpochEnded) -> None:
        if self._names:
            self._post(_EPOCH, self._epoch_results)

    def _epoch_results(self) -> dict[str, float]:
        self._training.read_metrics()
        return {f"logged/{name}_epoch": value for name, value in self._training.take().items()}

    @on_event
    def _loop_end(self, event: LoopEnded) -> None:
        if (returned := self._returned) is not None:
            self._post(_LAST_LOSS, lambda: {"returned": float(returned)})

    @on_event
    def _evaluation_start(self, event: EvaluationStarted) -> None:
        self._evaluation.begin()

    @on_event
    def _evaluation_batch_start(self, event: EvaluationBatchStarted) -> None:
        self._weight = 1
        self._loader = event.dataloader_idx
        self._logged_losses = {}
        with suppress(UnreadableBatchError):
            leaves(event.batch, skims=True)
            self._weight = batch_size(event.batch) or 1

    @on_event
    def _evaluation_batch_end(self, event: EvaluationBatchEnded) -> None:
        """Record the batch's loss: an output or logged value that is named like one, or else a scalar output."""
        named = self._logged_losses | (dict(event.output) if isinstance(event.output, Mapping) else {})
        found = [value for key, value in named.items() if _LOSS_KEY.fullmatch(str(key))]
        for loss in [*found, event.output, *self._logged_losses.values()]:
            if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
                tag = "test_loss" if self.loop.stage == "test" else "val_loss"
                return self._losses.add(tag + self._suffix, loss, self._weight)

    @on_event
    def _evaluation_batches_end(self, event: EvaluationBatchesEnded) -> None:
        self._weight = 1
        self._loader = 0
        self._evaluation.read_metrics()

    @on_event
    def _evaluation_end(self, event: EvaluationEnded) -> None:
        def results() -> dict[str, float]:
            found = self._losses.take() | {f"logged/{name}": v for name, v in self._evaluation.take().items()}
            return {} if self.group.progress.is_sanity_check else found

        self._post(_EVALUATION, results)

    def _post(self, topic: str, results: Callable[[], dict[str, float]]) -> None:
        self.group.mailbox.post(topic, lambda: (self._dashboards.step(), results()))

    def _write_results(self, seen: dict[int, tuple[int, dict[str, float]]], places: dict[int, Progress]) -> None:
        """Write one point for each step, since ranks whose epochs differ in length post at different steps."""
        if self._curves is None:
            return
        for step in sorted({step for step, _ in seen.values()}):
            values = _by_tag({rank: each for rank, (at, each) in seen.items() if at == step}, self.group.world_size)
            self._amend_loss(values.pop("returned", None))
            self._curves.write(Point(step, values, wanted=True))
            self._pass_on(step, values)

    @override
    def close(self, error: BaseException | None) -> None:
        if self._curves is None:
            return
        if not self.group.heartbeat.over:
            self._fetch_own_values()
        self._curves.close(failed=error is not None)
        self._pass_on_latest()
        for other in self._others:
            other.close()
        found = self._training.found | self._evaluation.found
        missing = [name for name in self._names if name not in found]
        if missing and error is None and self.loop.stage == "fit":
            text = f"`track` names {missing[:20]}, which this run neither logged nor has as a metric."
            self.group.errors.warn_once("track", text)
        for name, cause in (self._training.errors | self._evaluation.errors).items():
            if cause is not None:
                text = f"The metric {name!r} has no curve, because it cannot be computed for one rank ({cause})."
                self.group.errors.warn_once("tracked metric", text)

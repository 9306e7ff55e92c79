"""Keeps this rank's history of its layers, and brings the ranks' histories together for an incident.

Gradients are noted at every step, from the read that the step makes anyway. Outputs and weights are measured in a
*look*: now and then for a baseline, and at every step while a check asks for it. All of it reaches the host with the
step's table.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_nanwatch.capture.events import ModelsChanged, RowLeaving, TableArrived, UpdateQueued, on_event
from lightning_nanwatch.capture.step import Norms, Step
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.compat.dynamo import has_compiled
from lightning_nanwatch.layers import words
from lightning_nanwatch.layers.blocks import Blocks
from lightning_nanwatch.layers.departure import Departure, exploded_weights, from_past, from_peers, has_peer_moved
from lightning_nanwatch.layers.history import GRADIENT, OUTPUT, TOTAL_NAMES, TOTALS, WEIGHTS, History, Reading
from lightning_nanwatch.layers.outputs import OutputTap, measured_modules, readings
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.records.table import Table
from lightning_nanwatch.utils.medians import median
from lightning_nanwatch.utils.tensors import as_float32

_BASELINE_EVERY = 32  # Before this step, a baseline is taken at each power of two.
_CLOSE_LOOKS = 48  # This many close looks may be taken in a row. One more is allowed with each baseline.
_KEPT_FOR_URGENT = 12
_MOST_REGROUPINGS = 8
_MOST_PEERS = 3
_STILL_RELEVANT = 16
_MOST_LEAD_UPS = 6


@dataclass(frozen=True)
class LeadUp:
    """The histories of the rank that an incident names and of a few others."""

    rank: int
    histories: dict[int, History]
    departure: Departure | None
    is_shared: bool  # The incident names every rank.


class LayerWatch:
    def __init__(self, view: View, group: RankGroup, stored: dict[str, Any]) -> None:
        self._view = view
        self._group = group
        self._measuring = group.errors.tolerated("measure the layers", "An incident may not name its layer.")
        self._histories: dict[int, History] = {}
        with self._measuring:
            self._histories = {series: History.restored(each) for series, each in stored.get("histories", [])}
        self._optimizers: dict[int, float] = {}
        self._blocks: Blocks | None = None
        self._regroupings = 0
        self._tap: OutputTap | None = None
        self._keys: dict[str, Any] = {}  # This says what the vectors that wait for the table mean.
        self._unnoted: TableArrived | None = None
        self._steps = 0
        self._is_looking = True
        self._looks_due = 0
        self._next_look = 0
        self._allowance = _CLOSE_LOOKS
        self._lead_ups: dict[int | None, LeadUp] = {}
        self._first_found: Departure | None = None
        #: An incident may have named this rank.
        self.is_named = False

    def state(self) -> dict[str, Any]:
        return {"histories": [[series, each.state()] for series, each in self._histories.items()]}

    def history(self, step: Step) -> History:
        self._catch_up(UpdateQueued())
        if step.series not in self._histories:
            self._histories[step.series] = History(step.number)
        return self._histories[step.series]

    def look_closer(self, steps: int, is_urgent: bool = False) -> None:
        """Measure the outputs in this many next steps, unless that has been done too often lately."""
        if self._allowance > (0 if is_urgent else _KEPT_FOR_URGENT):
            self._looks_due = max(self._looks_due, steps)
            self._begin_look()

    def insist(self, steps: int) -> None:
        """Do the same whatever has been spent, for an incident that is sure to come."""
        self._allowance = max(self._allowance, steps)
        self.look_closer(steps, is_urgent=True)

    def awaits_outputs(self, step: Step) -> bool:
        """Whether outputs can be measured in this run, and were not in this step."""
        latest = self.history(step).latest(OUTPUT)
        return self._can_see_outputs() and (latest is None or latest[0] < step.number)

    def _can_see_outputs(self) -> bool:
        with self._measuring:
            return not (self._view.loop.support.sharded or has_compiled())
        return False

    def _begin_look(self) -> None:
        self._is_looking = True
        if self._can_see_outputs():
            with self._measuring:
                self._tap = self._tap or OutputTap(self._view, measured_modules(self._view.loop.model), self._measuring)
                self._view.around_forward = self._tap.around

    @on_event
    def _follow_models(self, event: ModelsChanged) -> None:
        self._catch_up(UpdateQueued())
        self._blocks = None
        self._regroupings = 0
        self._tap = None
        self._view.around_forward = None

    @on_event
    def _send_along(self, event: RowLeaving) -> None:
        step = event.step
        self._keys = {}
        if step.optimizer_index < len(step.local_norms):
            norms = step.local_norms[step.optimizer_index]
            event.local[GRADIENT] = as_float32(norms.each)
            self._keys[GRADIENT] = norms.owners
        if self._tap is not None and (outputs := self._tap.take()) is not None:
            event.local[OUTPUT], self._keys[OUTPUT] = outputs
        if self._is_looking and (weights := self._read_weights(step)) is not None:
            event.local[WEIGHTS] = weights.each.float()
            self._keys[WEIGHTS] = weights.owners

    def _read_weights(self, step: Step) -> Norms | None:
        """Read those of every optimizer, and return those of the step's."""
        with self._measuring:
            read = [] if step.unmeasured else list(map(self._view.weights.read, self._view.loop.optimizers))
            return read[step.optimizer_index] if step.optimizer_index < len(read) else None
        return None

    def _by_block(self, owners: list[int], norms: np.ndarray, may_regroup: bool = True) -> Reading:
        """A parameter that has begun to train gets a block. A frozen one that an optimizer holds gets none."""
        blocks = self._blocks
        if blocks is None or (may_regroup and self._regroupings < _MOST_REGROUPINGS and not blocks.knows(owners)):
            self._regroupings += 1
            trained = {*(owners if may_regroup else ()), *(blocks.numbers if blocks else ())}
            self._blocks = blocks = Blocks(self._view.loop.model, trained)
        return blocks.reading(owners, norms)

    @on_event
    def _take_table(self, event: TableArrived) -> None:
        self._unnoted = event
        if event.table.high("step_begins"):
            self._plan_next_step()

    @on_event
    def _catch_up(self, event: UpdateQueued) -> None:
        if (unnoted := self._unnoted) is not None:
            self._unnoted = None
            self._note(*unnoted)

    def _note(self, step: Step, table: Table, local: Mapping[str, np.ndarray]) -> None:
        row = table.values[self._group.rank].tolist()
        columns = table.columns
        optimizer = row[columns["optimizer"]]
        if self._optimizers.setdefault(step.series, optimizer) != optimizer:  # Another training has begun.
            self._optimizers[step.series] = optimizer
            self._histories.pop(step.series, None)
        history = self._histories.get(step.series) or self.history(step)
        loss = row[columns["loss"]]
        scale = row[columns["scale"]]
        if row[columns["dropped"]]:
            return
        history.add(TOTALS, step.number, Reading(TOTAL_NAMES, np.array((loss, row[columns["grad_norm"]]))))
        if GRADIENT in local:
            norms = local[GRADIENT] / scale if scale else local[GRADIENT]
            history.add(GRADIENT, step.number, self._by_block(self._keys[GRADIENT], norms))
        if WEIGHTS in local:
            history.add(WEIGHTS, step.number, self._by_block(self._keys[WEIGHTS], local[WEIGHTS], False))
        if OUTPUT in local and math.isfinite(loss):
            for signal, reading in readings(local[OUTPUT], self._keys[OUTPUT]).items():
                if signal == OUTPUT and self._steps > _BASELINE_EVERY:
                    self._follow_growth(history.latest(OUTPUT), step.number, reading)
                history.add(signal, step.number, reading)

    def _follow_growth(self, earlier: tuple[int, Reading] | None, number: int, reading: Reading) -> None:
        """A layer may grow to overflow with no sign in the loss. Look at it again by the time that it has doubled."""
        if earlier is None or earlier[1].names != reading.names or self._allowance <= _CLOSE_LOOKS // 2:
            return
        with np.errstate(all="ignore"):
            growth = np.log2(np.fmax.reduce(reading.values / np.fmax(earlier[1].values, 0.1 * median(reading.values))))
        if growth > 0.5:
            self._next_look = self._steps + int((number - earlier[0]) / growth)

    def _plan_next_step(self) -> None:
        """The first step's outputs are not measured, since that step shows whether anything is compiled."""
        self._steps += 1
        if self._looks_due:
            self._looks_due -= 1
            self._allowance -= 1
        is_baseline = self._steps % _BASELINE_EVERY == 0 or _BASELINE_EVERY % self._steps == 0
        self._allowance = min(self._allowance + is_baseline, _CLOSE_LOOKS)
        self._is_looking = False
        self._view.around_forward = None
        if 0 < self._next_look <= self._steps:
            self._next_look = 0
            self._looks_due = max(self._looks_due, 1)
        if is_baseline or self._looks_due:
            self._begin_look()

    def has_other_rank_moved(self, step: Step, rank: int) -> bool:
        """Of two ranks, whether the layers show that the other one has departed from this one. This is collective."""
        look = partial(self.history, step)
        return bool(self._group.agree("the layers", look, lambda seen: has_peer_moved(seen[rank], seen[1 - rank])))

    def with_layer(self, step: Step, incident: Incident, ranks: Sequence[int], looks_back: bool) -> Incident:
        """Add the layer at which these ranks left their peers, or also their past. This is collective."""

        def judge(own: History, peers: list[History]) -> tuple[Departure | None, dict[str, Any]]:
            found = from_peers(own, peers) or (from_past(own) if looks_back else None)
            self._first_found = self._recently_found(step) or found
            exploded = exploded_weights(own) if looks_back else None
            return found, {
                "layer": found and words.of_departure(found),
                "weights": exploded and words.of_weights(exploded),
            }

        found, facts = self._examine(step, incident, ranks, judge)
        if found is None:
            return incident
        return replace(incident, module=found.module, onset=found.onset).with_evidence(**facts)

    def with_lead_up(self, step: Step, incident: Incident) -> Incident:
        """Add what grew in the steps before a non-finite value. This is collective."""

        def judge(own: History, peers: list[History]) -> tuple[Departure | None, dict[str, Any]]:
            earlier = self._recently_found(step)
            found = None if incident.origin == "input" else earlier or from_past(own, with_gradients=False)
            grown = [words.of_climb(own), words.of_departure(found) if found else None]
            is_overflow = found is not None or incident.cause == "precision"
            return found, {"before": "\n".join(filter(None, grown)), "float16": words.of_float16(own, is_overflow)}

        found, facts = self._examine(step, incident, incident.ranks, judge)
        return replace(incident, onset=found.onset if found else None).with_evidence(**facts)

    def _recently_found(self, step: Step) -> Departure | None:
        """An explosion soon reaches every layer, so the one that was found first says the most."""
        found = self._first_found
        return found if found is not None and 0 <= step.number - found.step <= _STILL_RELEVANT else None

    def _examine(
        self,
        step: Step,
        incident: Incident,
        ranks: Sequence[int],
        judge: Callable[[History, list[History]], tuple[Departure | None, dict[str, Any]]],
    ) -> tuple[Departure | None, dict[str, Any]]:
        group = self._group
        suspect = ranks[0] if ranks and not group.is_alone else group.rank
        is_shared = len(incident.ranks) == group.world_size
        others = [rank for rank in group.present if rank != suspect and (is_shared or rank not in ranks)][:_MOST_PEERS]
        self.is_named |= group.rank in ranks[:16] and not is_shared

        def look() -> History | None:
            if group.rank == suspect and (weights := self._read_weights(step)) is not None:
                reading = self._by_block(weights.owners, weights.each.cpu().numpy(), may_regroup=False)
                self.history(step).add(WEIGHTS, step.number, reading)
            return self.history(step) if group.rank in (suspect, *others) else None

        def decide(seen: dict[int, History | None]) -> tuple[Departure | None, dict[str, Any]] | None:
            histories = {rank: each.copy() for rank, each in seen.items() if each is not None}
            if suspect not in histories:
                return None
            peers = [each for rank, each in histories.items() if rank != suspect and not is_shared]
            found, facts = judge(histories[suspect], peers)
            at = group.progress.step if incident.step is None else incident.step
            lead_up = LeadUp(suspect, histories, found, is_shared)
            self._lead_ups = dict([*self._lead_ups.items()][1 - _MOST_LEAD_UPS :]) | {at: lead_up}
            return found, facts

        return group.agree("the layers", look, decide) or (None, {})

    def take_lead_up(self, incident: Incident) -> LeadUp | None:
        """On rank 0, what was gathered for this incident. Any thread may call this."""
        return self._lead_ups.pop(incident.step, None)

"""Writes a run's replay bundles, within ``max_bundles``. The last of those is kept for a step that has failed."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

from lightning_nanwatch.capture.loop import Data, Loop
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.engine import rebuilding
from lightning_nanwatch.records.bundle import FILE_NAME, Bundle
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.replay.packing import pack
from lightning_nanwatch.replay.replayer import Case
from lightning_nanwatch.replay.samples.dataset_index import certain_indices
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.attributes import Numbers, changed, numbers_of
from lightning_nanwatch.utils.files import remove, replacing, unused

MAX_BUNDLE_BYTES = 1 << 30
_COUNT = "bundles"


@dataclass(frozen=True)
class Recording:
    """A step as one rank has run it, on the host."""

    rank: int
    case: Case
    indices: list[int]
    spike: dict[str, Any] = field(default_factory=dict)
    loss: float | None = None


class Bundles:
    """Any rank may write one, on its own host. They count them together in the store."""

    def __init__(self, loop: Loop, group: RankGroup, responder: Responder, most: int) -> None:
        self._loop = loop
        self._group = group
        self._responder = responder
        self._most = most
        self._first_numbers: Numbers = {}

    def note_start(self) -> None:
        self._first_numbers = numbers_of(self._loop.model)

    def record(self, micro: MicroBatch, case: Case, **spike: Any) -> Recording:
        data = self._loop.find(Data)
        indices = certain_indices(micro, data is None or data.may_reorder)
        # Only the attributes that the run has changed are saved, so that a fix in the code can set the others.
        numbers = changed(self._first_numbers, numbers_of(self._loop.model))
        return Recording(self._group.rank, replace(case.on_host(), numbers=numbers), indices, spike)

    def has_room(self, has_failed: bool) -> bool:
        return self._count(0) < self._limit(has_failed)

    def _limit(self, has_failed: bool) -> int:
        if self._loop.support.sharded or self._loop.find(StepFunction) is None:
            return 0
        return self._most if has_failed else self._most - 1

    def _count(self, more: int) -> int:
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            return self._group.channel.store.add(_COUNT, more)
        return more

    def fetch(self, source: int, record: Callable[[], Recording | None], has_failed: bool) -> Recording | None:
        """Give rank 0 what ``record`` makes on ``source``, if there is room for another bundle. This is collective."""
        group = self._group
        if group.is_alone or not group.on_rank_0("room for a bundle", lambda: self.has_room(has_failed)):
            return None
        return group.share("the replay bundle", source, record, [0])

    def write_from(
        self, source: int, record: Callable[[], Recording | None], incident: Incident, has_failed: bool
    ) -> Incident:
        """Have rank 0 write what ``fetch`` gives it, and return the incident to all ranks. This is collective."""
        recording = self.fetch(source, record, has_failed)
        written = self._group.on_rank_0("a bundle", lambda: recording and self._write(recording, incident, has_failed))
        return written or incident

    def write_first(self, task: str, micro: MicroBatch, case: Case, incident: Incident, has_failed: bool) -> Incident:
        """Write this rank's own step, if it is the first rank that comes with this task."""
        if self.has_room(has_failed) and self._group.claim(f"the bundle of {task}"):
            return self._write(self.record(micro, case), incident, has_failed)
        return incident

    def _write(self, recording: Recording, incident: Incident, has_failed: bool) -> Incident:
        """Write a bundle if there is room, and return the incident with the command that replays it."""
        with self._group.errors.tolerated("write a replay bundle"):
            if (bundle := self._pack(recording, incident)) is None:
                return incident.with_evidence(replay="no bundle: it would exceed 1 GiB")
            return self._store(bundle.write, incident, has_failed)
        return incident

    def draft(self, recording: Recording, incident: Incident) -> IO[bytes] | None:
        """Write a bundle that may never be wanted to a file with no name, which goes away when it is closed."""
        with self._group.errors.tolerated("write a replay bundle"):
            if (bundle := self._pack(recording, incident)) is not None:
                file = tempfile.TemporaryFile()  # noqa: SIM115
                _save(bundle.write, file)
                return file
        return None

    def publish(self, draft: IO[bytes], incident: Incident) -> Incident:
        """Store the draft for a warning if there is room, and return the incident with the command that replays it."""
        with self._group.errors.tolerated("write a replay bundle"):
            draft.seek(0)
            return self._store(lambda file: shutil.copyfileobj(draft, file), incident, has_failed=False)
        return incident

    def _pack(self, recording: Recording, incident: Incident) -> Bundle | None:
        base = None
        if not self._group.errors.device_is_lost:
            view = self._loop.find(View)
            base = set() if view is None else view.weights.untouched()
        complete = self._responder.complete(incident)
        bundle = pack(self._loop.get(StepFunction), recording.case, complete, recording.rank, MAX_BUNDLE_BYTES, base)
        if bundle is None:
            return None
        recipe = self._recipe()
        bundle = replace(bundle, hyperparameters=recipe.values, config_keys=recipe.config_keys)
        return replace(bundle, indices=recording.indices, spike=recording.spike, loss=recording.loss)

    def _recipe(self) -> rebuilding.Recipe:
        function = self._loop.get(StepFunction)
        with self._group.errors.tolerated("tell how the model was built", "Replay its bundles from Python."):
            return rebuilding.recipe_for(function.model, function.describe()[1], function.saved_config())
        return rebuilding.Recipe()

    def _store(self, write: Callable[[IO[bytes]], None], incident: Incident, has_failed: bool) -> Incident:
        if self._count(1) > self._limit(has_failed):
            self._count(-1)
            return incident
        folder = unused(self._responder.folder / f"step_{self._responder.complete(incident).step}")
        try:
            with replacing(folder / FILE_NAME) as scratch, scratch.open("wb") as file:
                _save(write, file)
        except OSError:
            remove(folder)
            self._count(-1)
            raise
        command = rebuilding.command(self._loop.model, self._recipe(), folder, self._group.errors.device_is_lost)
        return replace(incident, bundle=folder.name).with_evidence(replay=command)


def _save(write: Callable[[IO[bytes]], None], file: IO[bytes]) -> None:
    try:
        write(file)
    except RuntimeError as error:  # This is how torch reports a full disk.
        raise OSError(error) from error

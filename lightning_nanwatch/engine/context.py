"""What a check is given to work with."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_nanwatch.capture.events import Events
from lightning_nanwatch.capture.loop import Data, Loop
from lightning_nanwatch.capture.update import Action
from lightning_nanwatch.capture.view import View
from lightning_nanwatch.comm.rank_group import RankGroup
from lightning_nanwatch.engine.bundles import Bundles
from lightning_nanwatch.engine.capabilities import ModelCalls
from lightning_nanwatch.engine.policy import Response
from lightning_nanwatch.layers.watch import LayerWatch
from lightning_nanwatch.records.damage import Damage
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.records.tally import Tally
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.replay.samples.ids import bounded
from lightning_nanwatch.replay.samples.names import SampleNames
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.reporting.message import plain
from lightning_nanwatch.reporting.responder import Responder
from lightning_nanwatch.utils.patches import Patches


@dataclass(frozen=True)
class Context:
    """The checks of one run share all of this but ``options``, which are those of each check's own callback."""

    options: Options
    loop: Loop
    group: RankGroup
    responder: Responder
    events: Events
    patches: Patches  # These are undone when the run ends.
    bundles: Bundles
    tally: Tally
    damage: Damage
    reruns_model: bool = False  # The model's calls will do, if the loop cannot rerun a whole step.

    @cached_property
    def view(self) -> View:
        return self.loop.get(View)

    @cached_property
    def layers(self) -> LayerWatch:
        """The run's history of its layers, which is kept once any check has asked for it."""
        if (layers := self.loop.find(LayerWatch)) is None:
            layers = LayerWatch(self.view, self.group, self.tally.histories.get("layers", {}))
            self.loop.capabilities.append(layers)
            self.events.add(layers)
            self.tally.sources["layers"] = layers.state
        return layers

    @property
    def function(self) -> StepFunction | None:
        """What can be rerun of a training step."""
        calls = self.loop.find(ModelCalls) if self.reruns_model else None
        return self.loop.find(StepFunction) if calls is None else calls.function

    def reruns(self, has_failed: bool) -> bool:
        """Whether the user's code may run again. A step has failed if it is stopped, skipped or rolled back."""
        diagnose = self.options.diagnose
        is_wanted = diagnose == "always" or (bool(diagnose) and has_failed)
        return is_wanted and self.function is not None

    @property
    def why_no_rerun(self) -> str:
        if self.function is None:
            return "this loop cannot rerun a step"
        if self.options.diagnose:
            return "the run goes on, so the step was not rerun"
        return "diagnose=False, so the step was not rerun"

    def replayer(self, function: StepFunction | None = None, loss_suffices: bool = False) -> Replayer:
        """A replayer for one incident, of the training step unless another is given."""
        deadline = time.monotonic() + self.options.diagnosis_timeout
        function = function or self.function
        assert function is not None, "`reruns` has said so"
        return Replayer(function, self.loop.device, deadline, loss_suffices)

    def names(self, may_load: bool) -> SampleNames:
        """Names this rank's samples. Records ``may_load`` again only where the step may be rerun."""
        data = self.loop.find(Data)
        seconds = self.options.diagnosis_timeout if may_load else None
        may_reorder = data is None or data.may_reorder
        return SampleNames(self.group.rank, may_reorder, self._describe, seconds, self.damage.failed_indices)

    def _describe(self, batch: Any, position: int) -> str | None:
        describe = self.options.describe_sample
        try:
            return None if describe is None else bounded(describe(batch, position))
        except Exception as error:
            self.group.errors.warn_once("describe", plain(f"describe_sample raised {error!r}."))
            return None

    def response(self, kind: str, option: str, tally: Tally | None = None) -> Response:
        """What this option asks for, unless the kind is fatal or the strategy cannot undo a step."""
        action = Action(getattr(self.options, option))
        if kind in self.options.fatal or not (action is Action.APPLY or self.loop.support.can_undo):
            action = Action.STOP
        return Response(option, action, self.options.max_consecutive_skips, self.options.max_skip_share, tally)

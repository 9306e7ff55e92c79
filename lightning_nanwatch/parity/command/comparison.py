"""Decides which runs a comparison needs, and puts their findings together.

Two runs do for most scripts. Each further one takes away something that would hide a difference or feign one.
"""

from dataclasses import replace

from lightning_nanwatch.parity.command.judge_logged import LoggedFigures, unsteady
from lightning_nanwatch.parity.command.judge_updates import judge_updates
from lightning_nanwatch.parity.command.recipe import Recipe, advice
from lightning_nanwatch.parity.command.report import CommandReport
from lightning_nanwatch.parity.command.run import Run
from lightning_nanwatch.parity.command.runs import Runs
from lightning_nanwatch.parity.differences import Difference, ParityError
from lightning_nanwatch.parity.judge_step import Pairs, batchnorm_effect, tolerance_of
from lightning_nanwatch.parity.probe.order import Order, Role
from lightning_nanwatch.records.incident import listed

_SANDBOX = "Only Python's own file functions, torch.save and a few more can write under `nanwatch parity`."
_ONE_RANK = (
    "One rank gets the samples of all ranks in one batch. If that is too large, pass --samples. If the script takes "
    "its batch size from a constant, have it use the batch's own."
)


class Comparison:
    def __init__(self, runs: Runs, order: Order) -> None:
        self._runs = runs
        self._notes: list[str] = []
        self._failures: list[str] = []
        self._has_ended_an_epoch = True  # Each run that has failed has come that far.
        self._first = self._run(order, "the command as it is")
        self._ranks = len(self._first.traces)
        if self._ranks < 2:
            raise ParityError(
                "the command trains in one process. Give the command that you use for several devices, or pass "
                "--devices N where the script takes whatever GPUs there are."
            )
        self._order = order._replace(source=self._first.order.folder)

    def _run(self, order: Order, title: str) -> Run:
        run = Run(self._runs.run(order, title))
        where = "on one rank" if order.is_one_rank else "on its ranks"
        if "cannot" in run.notes:
            raise ParityError(f"{where}, {run.notes['cannot']}.")
        if run.failure is not None:
            hint = _ONE_RANK if order.role is Role.ONE and not run.updates else _SANDBOX
            self._has_ended_an_epoch &= any(name.startswith("epoch.") for name in run.notes)
            self._failures.append(f"{where}, {run.failure}\n{hint}")
        if not run.updates and "regroup" not in run.notes:
            raise ParityError(self._failures[-1] if run.failure else _why_nothing(run))
        return run

    def report(self) -> CommandReport:
        one = self._one_rank()
        many, found = self._evened(one)
        differences = judge_updates(one, many, self._first)
        if one.traces[0].divides_by_batch_size and any(each.what == "gradient" for each in differences):
            one, differences = self._with_scaled_divisor(one, many, differences)
        tolerance = tolerance_of(one.update(0)[0].step)
        logged = LoggedFigures(one.traces[0], many.traces, tolerance, one.order.shares_per_batch is None)
        differences = found + self._repeatable(one, differences + _with_cause_of_step(logged, differences))
        if self._failures and not differences and not self._has_ended_an_epoch:
            raise ParityError(f"the first {one.updates} updates agree, but then, {self._failures[0]}")
        self._add_notes(one, logged, differences)
        recipes = Recipe.of(one.traces), Recipe.of(self._first.traces)
        is_unsharded = any(each.is_same_on_all_ranks for each in one.main_readings())
        compared = f"the losses, gradients, weights and buffers of {min(one.updates, many.updates)} updates, and "
        compared += f"{logged.compared} logged figure{'s' * (logged.compared != 1)}"
        compared += ", through a validation" if one.traces[0].has_validated else ". No validation was reached"
        said = advice(*recipes, self._ranks, is_unsharded)
        return CommandReport(self._ranks, differences, recipes, said, compared, self._notes)

    def _one_rank(self) -> Run:
        title = "one rank, with the same weights and the ranks' samples together"
        one = self._run(self._order._replace(role=Role.ONE), title)
        if "regroup" in one.notes:
            alone = self._run(self._order._replace(role=Role.ALONE), "one rank, to count its batches for an update")
            theirs, own = self._first.traces[0].passes[0], alone.traces[0].passes[0]
            count, rest = divmod(theirs * self._ranks, own)
            if rest:
                raise ParityError(
                    f"an update takes {theirs} backward passes on each of {self._ranks} ranks, and {own} on one. "
                    "These cannot be given the same samples."
                )
            one = self._run(self._order._replace(role=Role.ONE, shares_per_batch=count), title)
        if one.traces[0].input_values <= max(each.input_values for each in self._first.traces):
            raise ParityError(
                "the ranks' samples could not be joined, since the model's inputs on one rank are no larger than on "
                "each of the ranks. Train on the batches of a DataLoader as they come."
            )
        return one

    def _evened(self, one: Run) -> tuple[Run, list[Difference]]:
        """Take away the effects of padding and of BatchNorm. The second is a difference of its own."""
        first = self._first
        before = first.update(0)[0].step
        syncs = bool(before.unsynced) and one.order.shares_per_batch in (None, self._ranks)
        if not syncs and not (one.traces[0].has_padded and self._differs(one, first)):
            return first, []
        order = self._order._replace(role=Role.EVEN, reference=one.order.folder, syncs_batchnorm=syncs)
        even = self._run(order, f"the ranks again, with {'synced BatchNorm' if syncs else 'the same padding'}")
        if syncs:
            self._notes.append("The numbers apart from BatchNorm's are from a run in which it is synced.")
        return even, [batchnorm_effect(before, even.update(0)[0].step, self._ranks)] if syncs else []

    def _differs(self, one: Run, many: Run) -> bool:
        logged = LoggedFigures(one.traces[0], many.traces, tolerance_of(one.update(0)[0].step), True)
        return bool(logged.differences or judge_updates(one, many, self._first))

    def _with_scaled_divisor(self, one: Run, many: Run, differences: list[Difference]) -> tuple[Run, list[Difference]]:
        """One device with the global batch would have that as its batch size, and would divide by it."""
        again = self._run(one.order._replace(scales_batch_size=True), "one rank, dividing by the joined batch's size")
        left = judge_updates(again, many, self._first)
        return (one, differences) if any(each.what == "gradient" for each in left) else (again, left)

    def _repeatable(self, one: Run, differences: list[Difference]) -> list[Difference]:
        """Leave out what differs even between two runs on one rank."""
        doubtful = [each for each in differences if each.cause in ("unknown", "mixed_samples", "own_share")]
        if not doubtful:
            return differences
        again = self._run(one.order._replace(is_repeat=True), "one rank again, to rule out chance")
        ours, theirs = (each.update(0)[0].step for each in (one, again))
        error = Pairs(ours.gradients, theirs.gradients).differing(tolerance_of(ours))[0]
        if error > tolerance_of(ours) and any(each.what != "logged" and each.error < 10 * error for each in doubtful):
            raise ParityError(
                f"two runs on one rank give gradients that differ by {error:.2g}. The step draws random numbers that "
                "cannot be shared, as from a NumPy Generator. Draw them with torch or in the dataset."
            )
        names = unsteady(one.traces[0], again.traces[0]) & {each.name for each in differences if each.what == "logged"}
        if names:
            self._notes.append(f"These figures change from run to run, and are left out: {listed(sorted(names))}.")
        return [each for each in differences if each.what != "logged" or each.name not in names]

    def _add_notes(self, one: Run, logged: LoggedFigures, differences: list[Difference]) -> None:
        if logged.local:
            self._notes.append(
                f"These figures cover only rank 0's share, as they are not synced: {listed(logged.local)}."
            )
        if one.traces[0].states_its_size:
            self._notes.append(
                f"The script has {self._ranks} as its world size even on one rank. A factor of {self._ranks} may be "
                "missed or feigned unless it asks dist.get_world_size()."
            )
        if differences and (ops := one.update(0)[0].step.uncontrolled):
            self._notes.append(f"Randomness from {listed(sorted(ops))} is still in the comparison.")
        if self._failures:
            self._notes.append(f"Some figures may be missing, because {self._failures[0]}")


def _with_cause_of_step(logged: LoggedFigures, others: list[Difference]) -> list[Difference]:
    """A loss or a gradient that differs and is logged has no cause of its own."""

    def follows(figure: Difference, other: Difference) -> bool:
        is_open = figure.name in logged.of_steps and figure.cause == "unknown"
        return other.what in ("loss", "gradient") and (is_open or abs(figure.ratio - other.ratio) < 1e-4)

    return [
        next((replace(each, why=other.why) for other in others if follows(each, other)), each)
        for each in logged.differences
    ]


def _why_nothing(run: Run) -> str:
    if "python" not in run.notes:
        return (
            "no Python process of the command has loaded the pack. That needs PYTHONPATH to stay as it was set, which "
            "python -I, a container, ssh and sbatch do not let it."
        )
    return "the command has ended before a torch optimizer had stepped on every rank."

"""Replaying a bundle in one process, away from the run that wrote it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nanwatch.adapters import replay_report
from lightning_nanwatch.adapters.lightning.bare_trainer import EVALUATIONS, attached, simulate_process_group
from lightning_nanwatch.adapters.lightning.step_function import EvaluationStep, TrainingStep
from lightning_nanwatch.adapters.pytorch.setup import Setup
from lightning_nanwatch.adapters.pytorch.step_function import PlainStep
from lightning_nanwatch.adapters.replay_report import ReplayReport
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.checks.nonfinite.evaluation import failing_tensors
from lightning_nanwatch.records.bundle import Bundle, BundleError
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.replay.device_comparison import OpRecord
from lightning_nanwatch.replay.packing import fingerprint, unpack
from lightning_nanwatch.replay.replayer import Case, Replayer, Result
from lightning_nanwatch.replay.samples.finder import SampleFinder, Symptom
from lightning_nanwatch.replay.samples.names import Sample, SampleNames
from lightning_nanwatch.replay.samples.spike_search import search_spike
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.replay.verdict import origin_at
from lightning_nanwatch.utils.patches import Patches


def replay_bundle(
    path: str | os.PathLike[str],
    model: nn.Module,
    device: str | torch.device | Sequence[str | torch.device] | None = None,
    precision: str | None = None,
    compute_loss: Callable[..., Any] | None = None,
) -> ReplayReport:
    """Run a recorded step on ``model``'s code, with the recorded batch, weights, buffers and random state.

    Breakpoints in the model work as usual, and its own weights are left as they are.

    Args:
        path: A bundle's folder, as in the message. ``Incident.bundle`` is its name beside the incident log.
        model: A ``LightningModule`` built as in the run, or the model that ``guard`` had, without its wrappers.
        device: Where to run. The default is a device of the recorded type if there is one, and otherwise the CPU.
            With a list of devices, the step runs on each, and the report names the first op at which they differ.
        precision: A precision that ``Trainer`` accepts. The default is the recorded one.
        compute_loss: For a bundle that ``guard`` wrote, the function that was given to ``step``.

    Raises:
        ValueError: If the bundle is missing or damaged, or belongs to another model. An error in the step is raised
            as it is, unless the bundle is that of an exception.
    """
    bundle = Bundle.read(path)
    devices: list[Any] = [device] if isinstance(device, str | int | torch.device) else [*(device or ())] or [None]
    if len(devices) == 1:
        return _replay(bundle, model, devices[0], precision, compute_loss)
    records = [OpRecord() for _ in devices]
    reports = [
        _replay(bundle, model, each, precision, compute_loss, record)
        for each, record in zip(devices, records, strict=True)
    ]
    return replay_report.comparison(_heading(bundle), list(map(str, devices)), records, reports[0])


def _heading(bundle: Bundle) -> str:
    return f"step {bundle.incident['step']} of rank {bundle.rank}"


def _replay(
    bundle: Bundle,
    model: nn.Module,
    device: Any,
    precision: str | None,
    compute_loss: Callable[..., Any] | None,
    record: OpRecord | None = None,
) -> ReplayReport:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator is not None and accelerator.type == bundle.device_type
    device = torch.device(device or (bundle.device_type if available else "cpu"))
    device = torch.device(device.type, 0) if device.type != "cpu" and device.index is None else device
    precision = precision or bundle.precision
    with Patches() as undo:
        if device.type == "cuda":  # The step may make tensors on "cuda", with no index.
            undo.enter_context(torch.cuda.device(device))
        function = _step_function(model, compute_loss, device, precision, bundle, undo)
        notes = _check_fit(bundle, model)
        for name, layer in model.named_modules():
            undo.set(layer, "training", name not in bundle.in_eval_mode)
        for name, parameter in model.named_parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(name not in bundle.frozen and parameter.is_floating_point())
        replayer = Replayer(function, device, loss_suffices=bundle.incident["severity"] == "warning")
        case = unpack(bundle, type(model).__module__)
        if not bundle.parameters:
            if isinstance(function, TrainingStep):
                function.model.trainer.precision_plugin.convert_module(model)
            case = replace(case, state={**model.state_dict(), **case.state})
        own = {name: each.detach() for name, each in model.named_parameters() if name in bundle.fingerprints}
        base = {name: each.to(getattr(torch, bundle.fingerprints[name][0])) for name, each in own.items()}
        if other := [name for name, each in base.items() if fingerprint(each) != bundle.fingerprints[name]]:
            notes.append(f"the frozen weights of {listed(other, 3)} are not those of the run")
        case = replace(case, state={**case.state, **base})
        float32 = precision == "32-true" != bundle.precision
        replayer.observers = [] if record is None else [record.observe]
        result = _first_run(replayer, bundle, case, float32)
        replayer.observers = []
        heading = _heading(bundle)
        setting = f"on {device.type} in {precision}"
        report: ReplayReport | None
        if bundle.loss is not None and result.status == "passed":
            report = replay_report.outlier(bundle.loss, result, heading, setting)
        elif bundle.spike:
            report = _spike(replayer, bundle, case, f"{heading} gives a spike {setting}")
        else:
            samples = _samples(replayer, bundle, case, result)
            report = replay_report.failure(bundle, result, samples, heading, setting, notes)
    is_as_recorded = (device.type, precision) == (bundle.device_type, bundle.precision)
    return report or replay_report.passed(bundle, heading, setting, is_as_recorded, notes)


def _first_run(replayer: Replayer, bundle: Bundle, case: Case, float32: bool) -> Result:
    rerun = replayer.run if bundle.incident["kind"] == "exception" else replayer.run_or_raise
    try:
        return rerun(case, float32)
    except AttributeError:
        if not isinstance(replayer.function, EvaluationStep):
            raise
        replayer.function.begins_evaluation = True  # The step may add to a list that one of those hooks makes.
        return rerun(case, float32)


def _micro_batch(case: Case) -> MicroBatch:
    return MicroBatch(case.batch, 0, case.arguments, case.size, False, case.random, {})


def _indexed(samples: list[Sample], bundle: Bundle) -> list[Sample]:
    return [replace(each, index=bundle.indices[each.position]) for each in samples] if bundle.indices else samples


def _samples(replayer: Replayer, bundle: Bundle, case: Case, result: Result) -> list[Sample]:
    """Search for the samples, unless the run has done so, since each rerun stops at the user's breakpoints."""
    if bundle.incident["cause"] != "unknown" or result.first_nonfinite is None:
        recorded = [each for each in bundle.incident["samples"] if each["rank"] == bundle.rank and "step" not in each]
        return [
            Sample(bundle.rank, each["position"], each["index"], each.get("source_index"), each.get("id"))
            for each in recorded
            if not each.get("candidate")
        ]
    finder = SampleFinder(replayer, SampleNames(bundle.rank), _micro_batch(case), case, Symptom.nonfinite(result))
    return _indexed(finder.samples(), bundle)


def _step_function(
    model: Any,
    compute_loss: Callable[..., Any] | None,
    device: torch.device,
    precision: str,
    bundle: Bundle,
    undo: Patches,
) -> StepFunction:
    if compute_loss is None:
        if not hasattr(model, "training_step"):
            raise BundleError("This model has no training_step, so pass the function of its loss as `compute_loss`.")
        undo.enter_context(attached(model, device, precision, bundle))
        if bundle.incident["stage"] in EVALUATIONS:
            return EvaluationStep(model, partial(failing_tensors, bundle.incident["path"]))
        return TrainingStep(model)
    simulate_process_group(bundle.rank, bundle.incident["world_size"], undo)
    function = PlainStep(Setup.plain(model, Optimizer([torch.zeros(1)], {}), None), device)
    function.function = compute_loss
    function.autocast = precision
    return function


def _check_fit(bundle: Bundle, model: nn.Module) -> list[str]:
    own = dict(model.named_parameters())
    if not bundle.parameters:
        return ["the bundle has no weights, so the model's own were used"]
    shared = [name for name in own if name in bundle.parameters and not torch.nn.parameter.is_lazy(own[name])]
    reshaped = [name for name in shared if own[name].shape != bundle.parameters[name].shape]
    if reshaped or not own.keys() & bundle.parameters.keys():
        what = f"the shape of {listed(reshaped, 3)} differs" if reshaped else "no parameter has the same name"
        remedy = "Build it with the run's arguments, and pass it to replay_bundle in Python"
        raise BundleError(
            f"The bundle is of a {bundle.model_class}, and this model does not match it: {what}. {remedy}."
        )
    new = [name for name in own if name not in bundle.parameters and name not in bundle.fingerprints]
    return [f"the bundle has no weights for {listed(new, 3)}"] if new else []


def _spike(replayer: Replayer, bundle: Bundle, case: Case, what: str) -> ReplayReport | None:
    found = search_spike(replayer, SampleNames(bundle.rank), _micro_batch(case), case, **bundle.spike)
    if not found.comes_again:
        return None
    rows = {"Value": found.value, "Found": None if found.samples else found.outcome}
    site = Site()
    if found.growth is not None:
        place, figures = found.growth
        rows = {"Origin": origin_at(place.op, place.site, place.backward, figures)[1], **rows}
        site = place.site
    return replay_report.reproduced(f"{what}.", rows, site, _indexed(found.samples, bundle))

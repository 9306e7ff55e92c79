"""Replaying a bundle in one process, away from the run that wrote it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nanwatch.plain.setup import Setup
from lightning_nanwatch.plain.step_function import PlainStep
from lightning_nanwatch.records.bundle import Bundle, BundleError
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.replay.index_checks import OutOfRangeError
from lightning_nanwatch.replay.packing import fingerprint, unpack
from lightning_nanwatch.replay.replayer import Replayer, Result
from lightning_nanwatch.replay.step_function import StepFunction
from lightning_nanwatch.replay.verdict import origin_of
from lightning_nanwatch.trainer.bare_trainer import attached, simulate_process_group
from lightning_nanwatch.trainer.step_function import TrainingStep
from lightning_nanwatch.utils.patches import Patches


@dataclass(frozen=True)
class ReplayReport:
    """The result of ``replay_bundle``.

    ``outcome`` is ``"reproduced"``, ``"fixed"`` or ``"not reproduced here"``, and ``message`` explains it. If the
    failure was reproduced and traced to an op, ``module`` and ``source`` say where that op ran.
    """

    outcome: str
    message: str
    module: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        return self.message


def replay_bundle(
    path: str | os.PathLike[str],
    model: nn.Module,
    device: str | torch.device | None = None,
    precision: str | None = None,
    compute_loss: Callable[..., Any] | None = None,
) -> ReplayReport:
    """Run a recorded step on ``model``'s code, with the recorded batch, weights, buffers and random state.

    Breakpoints in the model work as usual, and its own weights are left as they are.

    Args:
        path: A bundle's folder, as in the message. ``Incident.bundle`` is its name beside the incident log.
        model: A ``LightningModule`` built as in the run, or the model that ``guard`` had, without its wrappers.
        device: Where to run. The default is a device of the recorded type if there is one, and otherwise the CPU.
        precision: A precision that ``Trainer`` accepts. The default is the recorded one.
        compute_loss: For a bundle that ``guard`` wrote, the function that was given to ``step``.

    Raises:
        ValueError: If the bundle is missing or damaged, or belongs to another model. An error in the step is raised
            as it is, unless the bundle is that of an exception.
    """
    bundle = Bundle.read(path)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = accelerator is not None and accelerator.type == bundle.device_type
    device = torch.device(device or (bundle.device_type if available else "cpu"))
    device = torch.device(device.type, 0) if device.type != "cpu" and device.index is None else device
    precision = precision or bundle.precision
    with Patches() as undo:
        function = _step_function(model, compute_loss, device, precision, bundle, undo)
        notes = _check_fit(bundle, model)
        for name, layer in model.named_modules():
            undo.set(layer, "training", name not in bundle.in_eval_mode)
        for name, parameter in model.named_parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(name not in bundle.frozen and parameter.is_floating_point())
        replayer = Replayer(function, device)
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
        rerun = replayer.run if bundle.incident["kind"] == "exception" else replayer.run_or_raise
        result = rerun(case, float32=precision == "32-true" != bundle.precision)
    return _report(bundle, result, device, precision, notes)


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
        return TrainingStep(model)
    simulate_process_group(bundle.rank, bundle.incident["world_size"], undo)
    function = PlainStep(Setup.plain(model, Optimizer([torch.zeros(1)], {}), None), device)
    function.function, function.autocast = compute_loss, precision
    return function


def _check_fit(bundle: Bundle, model: nn.Module) -> list[str]:
    own = dict(model.named_parameters())
    if not bundle.parameters:
        return ["the bundle has no weights, so the model's own were used"]
    shared = [name for name in own if name in bundle.parameters and not torch.nn.parameter.is_lazy(own[name])]
    reshaped = [name for name in shared if own[name].shape != bundle.parameters[name].shape]
    if reshaped or not own.keys() & bundle.parameters.keys():
        what = f"{listed(reshaped, 3)} has another shape" if reshaped else "no parameter has the same name"
        raise BundleError(f"The bundle is of a {bundle.model_class}, and this model does not match it: {what}.")
    new = [name for name in own if name not in bundle.parameters and name not in bundle.fingerprints]
    return [f"the bundle has no weights for {listed(new, 3)}"] if new else []


def _report(bundle: Bundle, result: Result, device: torch.device, precision: str, doubts: list[str]) -> ReplayReport:
    step = f"step {bundle.incident['step']} of rank {bundle.rank}"
    setting = f"on {device.type} in {precision}"
    if result.raised_at is not None:
        site, error = result.raised_at, result.error.removeprefix(f"{OutOfRangeError.__name__}: ")
        message = (
            f"Reproduced: {step} raises {setting}.\n\n  Found    {error}\n  Origin   {site.source}\n{'':15}{site.code}"
        )
        return ReplayReport("reproduced", message, None, site.source)
    if result.status == "failed":
        lines = [f"Reproduced: {step} gives a non-finite {result.reached} {setting}."]
        lines[0] += "".join(f" Note that {each}." for each in doubts if "frozen" in each)
        if bundle.numbers:
            lines[0] += f" As in the run, {listed((f'{n} is {v}' for n, v in bundle.numbers.items()), 3)}."
        first = result.first_nonfinite
        if first is None:
            return ReplayReport("reproduced", lines[0])
        lines += ["", "  Origin   " + origin_of(first)[1].replace("\n", "\n" + " " * 11)]
        lines += [f"  Found    {first.pattern[0]}", f"  Next     {first.pattern[1]}"] if first.pattern else []
        return ReplayReport("reproduced", "\n".join(lines), first.site.module, first.site.source)
    if (device.type, precision) != (bundle.device_type, bundle.precision):
        doubts.append(f"it failed on {bundle.device_type} in {bundle.precision}")
    if bundle.incident["cause"] not in ("data", "computation", "precision"):
        doubts.append(f"the recorded cause is {bundle.incident['cause']!r}, so a pass says nothing about the code")
    if doubts:
        message = f"Not reproduced here: {step} passes {setting}, but {'; '.join(doubts)}."
        return ReplayReport("not reproduced here", message)
    return ReplayReport("fixed", f"Fixed: {step} now passes {setting}, the device type and precision it failed in.")

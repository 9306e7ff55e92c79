"""Finds the sample behind an exception, on the rank that raised it and without the others."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_nanwatch.capture.dataset_index import under_subset
from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.engine.check import Context
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.replay.bundle_writer import write_bundle
from lightning_nanwatch.replay.index_checks import OutOfRangeError
from lightning_nanwatch.replay.peer_replay import case_for
from lightning_nanwatch.replay.replayer import Case, Result
from lightning_nanwatch.replay.sample_finder import SampleFinder, Symptom
from lightning_nanwatch.replay.sample_names import MOST_SAMPLES_PER_RANK, Sample
from lightning_nanwatch.replay.sample_search import odd_value
from lightning_nanwatch.utils.random_state import random_state_kept

_REMEDY = "repair or remove this data"


def _whole_batch(raised: Raised, rank: int, indices: list[int], reason: str) -> Raised:
    """Give every record of the batch as a candidate."""
    details = {"Cause": f"unknown: {reason}"}
    if indices:
        details["Sample"] = f"the candidates are dataset indices {listed(indices, MOST_SAMPLES_PER_RANK)}"
    samples = [Sample(rank, at, index, is_candidate=True) for at, index in enumerate(indices[:MOST_SAMPLES_PER_RANK])]
    return replace(raised, samples=samples, details=details)


def in_loader(context: Context, raised: Raised, dataset: Any, indices: list[int]) -> Raised:
    """Load the batch's records one by one, to see which of them raise."""
    rank, guilty, settings = context.group.rank, [], context.settings.diagnosis
    deadline = time.monotonic() + settings.seconds
    with random_state_kept(torch.device("cpu")):
        for position, index in enumerate(indices if settings.enabled else ()):
            try:
                _ = dataset[index] if time.monotonic() < deadline else None
            except Exception as error:
                if Raised.of(error, "loader").site == raised.site:
                    guilty.append(Sample(rank, position, index, under_subset(dataset, index)))
    if not guilty or 1 < len(guilty) == len(indices):
        reason = "no one record explains it" if indices else "the loader does not show which records it was reading"
        return _whole_batch(raised, rank, indices, reason)
    details = {"Batch": f"the loader was fetching dataset indices {listed(indices, MOST_SAMPLES_PER_RANK)}"}
    details |= {"Cause": "data: loading this record raises it again", "Next": _REMEDY}
    return replace(raised, samples=guilty[:MOST_SAMPLES_PER_RANK], details=details)


def in_step(context: Context, raised: Raised, error: BaseException, micro: MicroBatch, is_training: bool) -> Raised:
    """Rerun the step on parts of its batch."""
    loop, rank, drawn = context.loop, context.group.rank, micro.drawn.get("", [])
    if context.group.errors.device_is_lost:
        return _after_device_error(context, raised, micro, is_training)
    if reason := _why_not_rerun(context, error, micro):
        return _whole_batch(raised, rank, drawn, reason)
    case = case_for(loop, micro, context.watcher.buffers.saved if is_training else {})
    replayer = context.replayer(None if is_training else loop.evaluation_function(lambda *_: []))
    whole = replayer.run(case)
    if whole.status != "threw" or (raised.place == "forward" and whole.raised_at != raised.site):
        return replace(raised, details={"Cause": "unknown: a rerun of this batch does not raise it"})

    def shows_in(result: Result) -> bool | None:
        is_alike = (result.raised_at, result.error.partition(":")[0]) == (
            whole.raised_at,
            whole.error.partition(":")[0],
        )
        return result.status == "threw" and (is_alike or None)

    finder = SampleFinder(replayer, context.names, micro, case, Symptom(shows_in))
    samples = [lone] if (lone := finder.lone_sample()) else finder.find()[0]
    kind, _, text = whole.error.partition(": ")
    value = odd_value(case, sorted({each.position for each in samples})) if samples else None
    details = {"Value": "; ".join(filter(None, [text if kind == OutOfRangeError.__name__ else None, value]))}
    if samples and not lone:
        details |= {"Cause": "data: a rerun raises it again, and passes without this data", "Next": _REMEDY}
    else:
        why = "the batch has only this sample" if lone else "the search could not tie it to a few samples"
        details["Cause"] = f"unknown: a rerun raises it again, and {why}"
        details["Batch"] = f"dataset indices {listed(drawn, MOST_SAMPLES_PER_RANK)}" if drawn and not lone else ""
    raised = replace(raised, samples=samples, details=details)
    return _with_bundle(context, raised, case.on_host(), context.watcher.weights.untouched()) if is_training else raised


def _why_not_rerun(context: Context, error: BaseException, micro: MicroBatch) -> str | None:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return "a step that ran out of memory is not rerun"
    if not context.settings.diagnosis.enabled:
        return "diagnose=False, so the step was not rerun"
    if context.loop.support.sharded:
        return "a sharded model cannot be rerun on one rank alone"
    return "the batch was not kept" if micro.batch is None or micro.random is None else None


def _after_device_error(context: Context, raised: Raised, micro: MicroBatch, is_training: bool) -> Raised:
    """Say what is known on the host. The batch is loaded again, since the copy on the device cannot be read."""
    drawn = micro.drawn.get("", [])
    reason = (
        "the device is unusable after this error. It reports errors late, so the line may come after the guilty one"
    )
    raised = _whole_batch(raised, context.group.rank, drawn, reason)
    remedy = "run this batch on the CPU, which names the bad value, or set CUDA_LAUNCH_BLOCKING=1 to get the line"
    raised = replace(raised, details=raised.details | {"Next": remedy})
    with suppress(Exception), random_state_kept(torch.device("cpu")):  # The dataset may work only in a worker.
        if drawn and is_training and micro.random is not None:
            loader = micro.loaders[""]
            items = [loader.dataset[each] for each in drawn] if loader.batch_sampler else loader.dataset[drawn]
            case = Case(loader.collate_fn(items), micro.arguments, micro.size, micro.random, {})
            return _with_bundle(context, raised, case, None)
    return raised


def _with_bundle(context: Context, raised: Raised, case: Case, base: set[str] | None) -> Raised:
    rank = context.group.rank
    if not (context.settings.diagnosis.max_bundles and context.group.claim("the exception's bundle")):
        return raised
    incident = context.responder.complete(exception({rank: raised}, context.group.world_size))
    with context.group.errors.tolerated("write a replay bundle"):
        incident = write_bundle(context.loop.step_function, case, incident, rank, context.responder.folder, base)
        command = incident.details["Replay"]
        if base is None and incident.bundle:
            command = f"{command[:-1]}, device='cpu')" if command.startswith("replay_") else f"{command} --device cpu"
        return replace(raised, bundle=incident.bundle, details=raised.details | {"Replay": command})
    return raised

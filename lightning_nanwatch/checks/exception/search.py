"""Finds the sample behind an exception, on the rank that raised it and without the others."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch.utils.data import DataLoader

from lightning_nanwatch.capture.step import MicroBatch
from lightning_nanwatch.checks.exception.judge import Raised, exception
from lightning_nanwatch.engine.capabilities import Evaluation
from lightning_nanwatch.engine.context import Context
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import listed
from lightning_nanwatch.replay.index_checks import OutOfRangeError
from lightning_nanwatch.replay.peer_replay import case_for, samples_at_rows
from lightning_nanwatch.replay.replayer import Case, Result
from lightning_nanwatch.replay.sample_search import odd_value
from lightning_nanwatch.replay.samples.dataset_index import under_subset
from lightning_nanwatch.replay.samples.finder import SampleFinder, Symptom
from lightning_nanwatch.replay.samples.names import MOST_SAMPLES_PER_RANK, Sample
from lightning_nanwatch.replay.samples.reloading import Records, reloading
from lightning_nanwatch.replay.sites import Site
from lightning_nanwatch.utils.random_state import RandomState

_REMEDY = "repair or remove this data"


_REVEALING = (IndexError, RuntimeError)  # torch's ops raise these. Another error may be the user's own way to stop.


def _unexplained(raised: Raised, candidates: list[Sample], reason: str) -> Raised:
    names = None
    if indices := [each.index for each in candidates if each.index is not None]:
        names = f"dataset indices {listed(indices, MOST_SAMPLES_PER_RANK)}"
    elif candidates:
        ids = [repr(each.id) for each in candidates if each.id is not None]
        names = listed(ids, 4) or f"the {len(candidates)} samples of the batch"
    evidence = Evidence(reason=reason, sample=names and f"the candidates are {names}")
    return replace(raised, samples=candidates, evidence=evidence)


def _whole_batch(context: Context, raised: Raised, micro: MicroBatch, reason: str) -> Raised:
    """Give every sample of the batch as a candidate."""
    if context.group.errors.device_is_lost:
        micro = replace(micro, batch=None)  # It cannot be read any more.
    case = Case(micro.batch, (), micro.size, RandomState.take(torch.device("cpu")), {})
    return _unexplained(raised, context.names(may_load=False).candidates(micro, case), reason)


def _sites_of_errors(records: Records) -> list[Site | None]:
    """Load each record alone, and return the line at which it raises."""
    sites: list[Site | None] = []
    for index in records.indices:
        try:
            records.load([index])
            sites.append(None)
        except Exception as error:
            sites.append(Raised.of(error, "loader").site)
    return sites


def in_loader(context: Context, raised: Raised, loader: DataLoader | None, indices: list[int]) -> Raised:
    """Load the batch's records one by one, to see which of them raise."""
    if loader is None or not indices:
        return _unexplained(raised, [], "the loader does not show which records it was reading")
    rank = context.group.rank
    samples = [Sample(rank, at, index, under_subset(loader.dataset, index)) for at, index in enumerate(indices)]
    guilty = []
    if context.reruns(has_failed=True):
        with suppress(RuntimeError), reloading(loader, indices, context.options.diagnosis_timeout) as again:
            sites = again.run(_sites_of_errors)
            guilty = [sample for sample, site in zip(samples, sites, strict=True) if site == raised.site]
    if not guilty or 1 < len(guilty) == len(indices):
        candidates = [replace(each, is_candidate=True) for each in samples[:MOST_SAMPLES_PER_RANK]]
        reason = (
            "no one record explains it" if context.options.diagnose else "diagnose=False, so no record was loaded again"
        )
        return _unexplained(raised, candidates, reason)
    evidence = Evidence(
        batch=f"the loader was fetching dataset indices {listed(indices, MOST_SAMPLES_PER_RANK)}",
        reason="loading this record raises it again",
        remedy=_REMEDY,
    )
    return replace(raised, samples=guilty[:MOST_SAMPLES_PER_RANK], cause="data", evidence=evidence)


def in_step(context: Context, raised: Raised, error: BaseException, micro: MicroBatch, is_training: bool) -> Raised:
    """Rerun the step on parts of its batch."""
    loop = context.loop
    drawn = micro.drawn.get("", [])
    if context.group.errors.device_is_lost:
        return _after_device_error(context, raised, micro, is_training)
    if reason := _why_not_rerun(context, error, micro):
        return _whole_batch(context, raised, micro, reason)
    if micro.trace is not None:
        micro.trace.find_batch(micro)
        found = in_step(context, raised, error, micro.trace.as_rerun(micro), is_training)
        positions = [each.position for each in found.samples]
        return replace(
            found, samples=samples_at_rows(context.view, context.names(True), micro, positions) or found.samples
        )
    case = case_for(loop, micro, context.view.buffers.saved if is_training else {})

    replayer = context.replayer(None if is_training else loop.get(Evaluation).step_function(lambda *_: []))
    whole = replayer.run(case)
    if whole.status != "threw" or (raised.place == "forward" and whole.raised_at != raised.site):
        return replace(raised, evidence=Evidence(reason="a rerun of this batch does not raise it"))

    def shows_in(result: Result) -> bool | None:
        if result.status != "threw":
            return False
        is_same_type = result.error.partition(":")[0] == whole.error.partition(":")[0]
        return True if is_same_type and result.raised_at == whole.raised_at else None

    finder = SampleFinder(replayer, context.names(may_load=True), micro, case, Symptom(shows_in))
    lone = finder.lone_sample()
    samples = finder.samples()
    kind, _, text = whole.error.partition(": ")
    value = odd_value(case, sorted({each.position for each in samples})) if samples else None
    value = "; ".join(filter(None, [text if kind == OutOfRangeError.__name__ else None, value]))
    if samples and not lone:
        reason = "a rerun raises it again, and passes without this data"
        raised = replace(raised, cause="data", evidence=Evidence(value=value, reason=reason, remedy=_REMEDY))
    else:
        why = "the batch has only this sample" if lone else "the search could not tie it to a few samples"
        indices = f"dataset indices {listed(drawn, MOST_SAMPLES_PER_RANK)}" if drawn and not lone else None
        evidence = Evidence(value=value, batch=indices, reason=f"a rerun raises it again, and {why}")
        raised = replace(raised, evidence=evidence)
    raised = replace(raised, samples=samples)

    return _with_bundle(context, raised, micro, case) if is_training else raised


def _why_not_rerun(context: Context, error: BaseException, micro: MicroBatch) -> str | None:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return "a step that ran out of memory is not rerun"
    if not context.reruns(has_failed=True):
        return context.why_no_rerun
    if not context.reruns(isinstance(error, _REVEALING)):
        return "only a step that raises an IndexError or a RuntimeError is rerun"
    if context.loop.support.sharded:
        return "a sharded model cannot be rerun on one rank alone"
    return "the batch was not kept" if micro.batch is None or micro.random is None else None


def _after_device_error(context: Context, raised: Raised, micro: MicroBatch, is_training: bool) -> Raised:
    """Say what is known on the host. The batch is loaded again, since the copy on the device cannot be read."""
    drawn = micro.drawn.get("", [])
    reason = (
        "the device is unusable after this error. It reports errors late, so the line may come after the guilty one"
    )
    raised = _whole_batch(context, raised, micro, reason)
    remedy = "run this batch on the CPU, which names the bad value, or set CUDA_LAUNCH_BLOCKING=1 to get the line"
    raised = replace(raised, evidence=replace(raised.evidence, remedy=remedy))
    if drawn and is_training and micro.random is not None and context.reruns(has_failed=True):
        with suppress(RuntimeError), reloading(micro.loaders[""], drawn, context.options.diagnosis_timeout) as again:
            case = Case(again.run(Records.collated), micro.arguments, micro.size, micro.random, {})
            return _with_bundle(context, raised, micro, case)
    return raised


def _with_bundle(context: Context, raised: Raised, micro: MicroBatch, case: Case) -> Raised:
    incident = exception({context.group.rank: raised}, context.group.world_size)
    incident = context.bundles.write_first("the exception", micro, case, incident, has_failed=True)
    return replace(raised, bundle=incident.bundle, evidence=replace(raised.evidence, replay=incident.evidence.replay))

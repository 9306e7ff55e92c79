"""Lists the checks."""

from lightning_nanwatch.checks.collectives.check import CrossedCalls
from lightning_nanwatch.checks.curves.collector import CurveCollector
from lightning_nanwatch.checks.data_split.batches import BatchCheck
from lightning_nanwatch.checks.data_split.epoch_lengths import EpochLengths
from lightning_nanwatch.checks.data_split.labels import LabelCheck
from lightning_nanwatch.checks.data_split.loaders import LoaderCheck
from lightning_nanwatch.checks.data_split.samplers import EvaluationPadding, SamplerCheck
from lightning_nanwatch.checks.data_split.streams import StreamCheck
from lightning_nanwatch.checks.device.reduction_audit import ReductionAudit
from lightning_nanwatch.checks.device.start_up import StartUpTest
from lightning_nanwatch.checks.divergence.check import DivergenceCheck
from lightning_nanwatch.checks.exception.check import ExceptionCheck
from lightning_nanwatch.checks.exception.outside import explain_outside_loop
from lightning_nanwatch.checks.nonfinite.evaluation import EvaluationCheck
from lightning_nanwatch.checks.nonfinite.guard import NonfiniteGuard
from lightning_nanwatch.checks.nonfinite.script_evaluation import ScriptEvaluationCheck
from lightning_nanwatch.checks.nonfinite.state import StateCheck
from lightning_nanwatch.checks.partial_eval.check import PartialPredictions, PartialResults
from lightning_nanwatch.checks.replicas.check import ReplicaComparison
from lightning_nanwatch.checks.schedule.check import ScheduleCheck
from lightning_nanwatch.checks.straggler.check import StragglerCheck
from lightning_nanwatch.checks.unused_parameters.check import UnusedParameters
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.session import Plan
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records.options import Options

#: The checks of each concern, in the order in which they judge and get events. ``NanWatch`` turns on all of them.
CHECKS: dict[str, list[type[Check]]] = {
    "curves": [CurveCollector],
    "nonfinite": [NonfiniteGuard, StateCheck, EvaluationCheck, ScriptEvaluationCheck],
    "data_split": [EvaluationPadding, BatchCheck, SamplerCheck, LoaderCheck, LabelCheck, StreamCheck, EpochLengths],
    "device": [StartUpTest, ReductionAudit],
    "divergence": [DivergenceCheck],
    "hang": [CrossedCalls],
    "partial_eval": [PartialResults, PartialPredictions],
    "replicas": [ReplicaComparison],
    "schedule": [ScheduleCheck],
    "straggler": [StragglerCheck],
    "unused_parameters": [UnusedParameters],
    "exception": [ExceptionCheck],  # This comes last, so that it reports only the errors that no other has explained.
}


def plan_for_all(options: Options) -> Plan:
    """Every check and the watchdog, with one set of options."""
    return Plan(job_plan(options), {check: options for checks in CHECKS.values() for check in checks})


def job_plan(options: Options) -> JobPlan:
    return JobPlan(options, options, explain=explain_outside_loop)

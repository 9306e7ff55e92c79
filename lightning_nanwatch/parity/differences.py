"""A number that differs between one device and several, and the causes that can be shown."""

import math
from dataclasses import dataclass, field
from typing import Any

#: Each cause has its explanation and its cure.
CAUSES = {
    "batchnorm": (
        "{module} is a BatchNorm layer, and each rank normalises by the statistics of its own share",
        "sync BatchNorm, with NanWatch(sync_batchnorm=True) or, in a plain script, with "
        "nn.SyncBatchNorm.convert_sync_batchnorm",
    ),
    "mixed_samples": (
        "the output of {module} for a sample depends on the rest of its batch, or on the rank",
        "look for a statistic over the batch axis in that module or just ahead of it",
    ),
    "summed_loss": (
        "the gradient is 1/{n} of one device's: the loss is a sum over the batch, or is divided by the world size, "
        "and DDP then averages over the ranks",
        "use a plain mean, or multiply a summed loss by the world size",
    ),
    "scaled_loss": (
        "the gradient is {n} times one device's, as when a mean loss is scaled by the world size",
        "remove that factor: DDP's average of mean losses is already the mean over the global batch",
    ),
    "reduced_loss": (
        "the step all-reduces a tensor that takes a gradient, and dist.all_reduce passes none between the ranks",
        "all-reduce a detached copy if it is for the log, and otherwise use torch.distributed.nn.all_reduce",
    ),
    "gather": (
        "the loss agrees and the step gathers across ranks, but the gather loses gradient on the way back",
        "use self.all_gather(..., sync_grads=True) or torch.distributed.nn.all_gather",
    ),
    "not_averaged": (
        "the ranks step on different gradients of {module}, so each trains a model of its own",
        "wrap every trained module in DistributedDataParallel, and call the wrapper, with no no_sync on the last pass",
    ),
    "unequal_split": (
        "the split is unequal, and DDP gives each rank's mean the same weight",
        "use a batch that divides by {n}, or weight each rank's loss by its share of the samples",
    ),
    "token_counts": (
        "each rank takes a mean over unequal token counts ({detail}), and DDP gives these means the same weight",
        "sum the loss, and divide it by the mean count over all ranks",
    ),
    "optimizer_setting": (
        "the gradients agree, but the optimizer's {detail}",
        "give the optimizer the same settings on any number of devices",
    ),
    "local_buffer": (
        "{detail} changes in another way, as when each rank updates it from its own share of the batch",
        "all-reduce or gather what goes into that update",
    ),
    "own_share": (
        "it covers only one rank's share of the data ({detail})",
        "sum the counts over all ranks before you divide, log a mean with sync_dist=True, or use a torchmetrics metric",
    ),
    "counted_n_times": (
        "it is {n} times one device's: it is summed over the ranks, although each has a mean or has read all the data",
        "divide it by the world size, or give each rank its own share of the data",
    ),
    "divided_by_n": (
        "it is 1/{n} of one device's: a sum is averaged over the ranks, or one share is divided by the whole count",
        "add it up over the ranks, as reduce_fx='sum' with sync_dist=True does",
    ),
    "unknown": ("unknown: no known signature fits", "{advice}"),
}
_ADVICE = {
    "update": "the gradients agree, so look at clipping and at whatever else changes gradients or weights in the step",
    "logged": "a mean over ranks of a figure that is no mean, such as an AUC or a perplexity, is one way to get this. "
    "Gather the outputs first, or use a torchmetrics metric",
}
_STEP_ADVICE = "look for a loss that couples samples (in-batch negatives, Dice) or is a mean over unequal token counts"


class ParityError(RuntimeError):
    """The comparison could not be made: the step threw, hung, or gave no finite gradient."""


@dataclass(frozen=True)
class Cause:
    name: str
    explanation: str
    remedy: str

    @classmethod
    def of(cls, name: str, ranks: int, module: str | None = None, detail: str = "", what: str = "gradient") -> "Cause":
        words = {
            "n": ranks,
            "module": spelled(module) if module else "the model",
            "detail": detail,
            "advice": _ADVICE.get(what, _STEP_ADVICE),
        }
        return cls(name, *(each.format(**words) for each in CAUSES[name]))


@dataclass(frozen=True)
class Difference:
    """One number that is not the same on N devices as on one.

    Attributes:
        what: ``loss``, ``gradient``, ``update``, ``buffer`` or ``logged``.
        name: The logged key, or the first module where it shows.
        ratio: Its size on N devices over that on one.
        error: The size of the difference, over that on one device.
    """

    what: str
    name: str | None
    ratio: float
    error: float
    why: Cause = field(repr=False)

    @property
    def cause(self) -> str:
        return self.why.name

    def to_json(self) -> dict[str, Any]:
        ratio, error = (each if math.isfinite(each) else None for each in (self.ratio, self.error))
        found = {"what": self.what, "name": self.name, "ratio": ratio, "cause": self.cause, "error": error}
        return found | {"explanation": self.why.explanation, "remedy": self.why.remedy}


def spelled(module: str) -> str:
    """A layer of an ``nn.Sequential`` has a number for its name.

    >>> spelled("0"), spelled("body.0")
    ('layer 0', 'body.0')
    """
    return f"layer {module}" if module[:1].isdigit() else module


def ratio_of(many: float, one: float) -> float:
    return many / one if one else math.inf if many else 1.0


def exact_ratio(ratio: float, ranks: int, tolerance: float = 2e-3) -> str | None:
    """Name a ratio that is a power of the number of ranks.

    >>> exact_ratio(0.2501, 4), exact_ratio(2.0, 4), exact_ratio(0.7, 4)
    ('1/N', 'the root of N', None)
    """
    names = {
        1: "N",
        -1: "1/N",
        2: "N squared",
        -2: "1 over N squared",
        0.5: "the root of N",
        -0.5: "1 over the root of N",
    }
    return next((name for power, name in names.items() if math.isclose(ratio, ranks**power, rel_tol=tolerance)), None)

"""Judges whether the ranks' results were ever put together."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from lightning_nanwatch.engine.capabilities import EpochResult
from lightning_nanwatch.records.evidence import Evidence
from lightning_nanwatch.records.incident import Incident, by_rank, listed

# The mean of each rank's value is not the value for all the data, if a figure is named like this.
_NOT_A_MEAN = re.compile(
    r"(?<![a-z])(au[a-z]*c|f1|f_?score|recall|precision|m?ap|ndcg|mrr|bleu|fid|pearson|spearman|corr\w*|rmse|r2|"
    r"perplexity|ppl|median|m?iou|eer|[wc]er|mcc|kappa)(?![a-z])",
    re.IGNORECASE,
)
_A_MEAN = re.compile(r"loss|acc|mse|mae|time|seconds", re.IGNORECASE)

# Such a figure tells of a rank's machine or of the run, and not of its data.
_OF_MACHINE = re.compile(
    r"(?<![a-z])(time|seconds|secs?|ms|duration|elapsed|throughput|speed|mem|memory|[gm]i?b|rank|lr|learning_rate)$|"
    r"^(step|epoch)$|^(time|mem|memory|lr|perf|sys|system|gpu)(?![a-z])|per_sec",
    re.IGNORECASE,
)
_SUMMARY = "A result covers one rank's share"


class Evaluated(NamedTuple):
    results: dict[str, EpochResult]
    is_apart: bool  # The rank has read only a shard, and the user's code has made no collective.


def _differs(values: list[float]) -> bool:
    finite = [each for each in values if math.isfinite(each)]
    return len(finite) > 1 and not math.isclose(min(finite), max(finite), rel_tol=1e-5, abs_tol=1e-12)


def partial_results(seen: dict[int, Evaluated]) -> Incident | None:
    found = [_unreduced({rank: each.results for rank, each in seen.items()}), _of_one_rank(seen)]
    return max(filter(None, found), key=lambda each: each.severity == "warning", default=None)


def partial_training_results(results: dict[int, dict[str, EpochResult]]) -> Incident | None:
    of_data = {rank: {key: each[key] for key in each if not _OF_MACHINE.search(key)} for rank, each in results.items()}
    incident = _unreduced(of_data)
    return incident and replace(incident, summary="A training epoch's result covers one rank's share")


def _of_one_rank(seen: dict[int, Evaluated]) -> Incident | None:
    if len(seen) < 2 or not all(each.is_apart for each in seen.values()):
        return None
    counts = Counter(key for each in seen.values() for key in each.results)
    own = {
        key: (rank, result)
        for rank, each in seen.items()
        for key, result in each.results.items()
        if counts[key] == 1 and not _OF_MACHINE.search(key)
    }
    # Ranks that each log under a name of their own mean to show their shares.
    if len({rank for rank, _ in own.values()}) != 1:
        return None
    keys = sorted(own, key=lambda key: not own[key][1].readers)
    rank, result = own[keys[0]]
    readers = " and ".join(dict.fromkeys(result.readers))
    evidence = Evidence(
        found=f"Only rank {rank} logs {listed(map(repr, keys), 3)}. It has read only its share of the data, and the "
        "ranks have gathered nothing",
        effect=f"{readers} will act on that share's value of {keys[0]!r}" if readers else None,
        remedy="Log it on every rank with sync_dist=True, gather the outputs first, or use a torchmetrics metric",
    )
    return Incident("partial_eval", _SUMMARY, [rank], "warning" if readers else "note", path=keys[0], evidence=evidence)


def _unreduced(results: dict[int, dict[str, EpochResult]]) -> Incident | None:
    first = {key: result for each in results.values() for key, result in each.items()}
    values = {key: {rank: each[key].value for rank, each in results.items() if key in each} for key in first}
    keys = sorted((key for key in first if _differs([*values[key].values()])), key=lambda key: not first[key].readers)
    if not keys:
        return None
    shown = [f"{key!r} is {by_rank({r: f'{value:.4g}' for r, value in values[key].items()})}" for key in keys[:3]]
    found = ". ".join(shown) + (f". The ranks also differ in {listed(map(repr, keys[3:]))}" if keys[3:] else "")
    readers = " and ".join(dict.fromkeys(first[keys[0]].readers))

    whole = [k for k in keys if _NOT_A_MEAN.search(k) or (first[k].is_from_epoch_end and not _A_MEAN.search(k))]
    remedies = ["Log with sync_dist=True"] if len(whole) < len(keys) else []
    if whole:
        remedies.append(
            f"For {listed(map(repr, whole), 3)} a mean over ranks would be wrong too, as for any figure that ranks or "
            "counts over all outputs: gather the outputs with self.all_gather first, or use a torchmetrics metric"
        )
    evidence = Evidence(
        found=f"{found}. Each value covers only that rank's share of the data, and loggers show rank 0's",
        effect=f"{readers} will act on one rank's value of {keys[0]!r}" if readers else None,
        remedy=". ".join(remedies),
    )
    severity = "warning" if readers else "note"
    return Incident("partial_eval", _SUMMARY, sorted(values[keys[0]]), severity, path=keys[0], evidence=evidence)


def partial_predictions(seen: dict[int, tuple[int, int | None]]) -> Incident | None:
    """Each rank gives its count of samples, and the dataset's length unless its predictions are taken care of."""
    counts = {rank: count for rank, (count, _) in seen.items()}
    totals = {total for _, total in seen.values()}
    if len(totals) > 1 or (total := totals.pop()) is None or not 0 < max(counts.values()) < total:
        return None
    if sum(counts.values()) > total + len(counts):  # The ranks have not split the data, and were cut short.
        return None
    evidence = Evidence(
        found=f"Of {total} samples, trainer.predict returns {by_rank(counts)}",
        remedy="Unless your code does so afterwards, save every rank's share with a BasePredictionWriter, "
        "gather the shares, or predict on one device",
    )
    return Incident(
        "partial_eval", "Predictions cover one rank's share", sorted(counts), stage="predict", evidence=evidence
    )

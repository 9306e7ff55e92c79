"""Judges whether the ranks' results were ever put together."""

import math
import re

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


def _differs(values: list[float]) -> bool:
    finite = [each for each in values if math.isfinite(each)]
    return len(finite) > 1 and not math.isclose(min(finite), max(finite), rel_tol=1e-5, abs_tol=1e-12)


def partial_results(results: dict[int, dict[str, EpochResult]]) -> Incident | None:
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
    summary = "A result covers one rank's share"
    severity = "warning" if readers else "note"
    return Incident("partial_eval", summary, sorted(values[keys[0]]), severity, path=keys[0], evidence=evidence)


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

"""Builds the HTML report, one file that loads nothing and runs no script. It says what it left out for size."""

import base64
from collections import Counter
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.reporting import charts, heat_map
from lightning_nanwatch.reporting.event_reader import Curve, read_curves
from lightning_nanwatch.reporting.failed_records import failed_records
from lightning_nanwatch.reporting.saved_runs import SavedRun, text_of

if TYPE_CHECKING:
    from lightning_nanwatch.reporting.sample_picture import Picture

_IN_FULL = 20  # This many incidents of a run are shown in full. The others get a row in a table.
_ROWS = 1000
_PICTURES_PER_INCIDENT = 3
_CHARTS = 16
_MAPPED = ("train_loss", "grad_norm")
_LEADING = (*_MAPPED, "val_loss", "test_loss", "step_time", "data_wait", "batch_size")


def render_page(runs: list[SavedRun]) -> str:
    """Return the page's HTML. Damaged curves and bundles are added to their run's ``problems``."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png"] = lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}"
    environment.filters["ranks"] = lambda ranks: name_ranks(ranks) if ranks else ""
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(sections=[_section(run) for run in runs], frame=charts)


def _section(run: SavedRun) -> dict[str, Any]:
    curves, problems = read_curves(run.folder)
    run.problems += problems
    tags = [tag for tag in _LEADING if tag in curves] + sorted(set(curves) - set(_LEADING))
    maps = {tag: found for tag in _MAPPED if tag in curves and (found := _departures(curves[tag]))}
    names = _worst_ranks_first(run.incidents, curves, maps)
    colours = charts.colours_for(sorted(names, key=_number) if len(charts.colours_for(names)) == len(names) else names)
    began = [
        (rank, each.step)
        for each in run.incidents
        if each.severity != "note" and each.stage == "train" and each.step is not None
        for rank in each.ranks or ()
    ]
    in_full = _most_important(run.incidents)
    others = [incident for index, incident in enumerate(run.incidents) if index not in in_full]
    return {
        "run": run,
        "counts": Counter(str(incident.severity) for incident in run.incidents),
        "verdicts": [_verdict(run, run.incidents[index]) for index in sorted(in_full)],
        "rows": others[:_ROWS],
        "rows_left_out": len(others[_ROWS:]),
        "maps": {
            tag: heat_map.draw(scores, steps, f"{tag}: how far each rank is from its peers", ranks, began)
            for tag, (scores, steps, ranks) in maps.items()
        },
        "records": failed_records(run.incidents),
        "banded": "band_median" in names,
        "charts": [charts.chart(tag, curves[tag], colours) for tag in tags[:_CHARTS]],
        "colours": colours,
        "ranks_left_out": len(names) - len(colours),
        "tags_left_out": tags[_CHARTS:],
    }


def _number(name: str) -> int:
    return int(name.removeprefix("rank_")) if name.startswith("rank_") else -1


def _departures(curves: dict[str, Curve]) -> tuple[np.ndarray, list[int], list[int]] | None:
    """The scores, steps and ranks of one tag's heat map."""
    names = sorted((name for name in curves if name.startswith("rank_")), key=_number)
    if not names or len(curves) < 2:
        return None
    steps = np.unique(np.concatenate([own for own, _ in curves.values()]))

    def aligned(name: str) -> np.ndarray:
        row = np.ma.array(np.zeros(len(steps)), mask=True)
        row[np.searchsorted(steps, curves[name][0])] = curves[name][1]
        return row

    centre = np.ma.masked_invalid(aligned("band_median")).filled(np.nan) if "band_median" in curves else None
    scores = heat_map.departure(np.ma.stack([aligned(name) for name in names]), centre)
    return scores, steps.tolist(), [_number(name) for name in names]


def _worst_ranks_first(
    incidents: list[Incident], curves: dict[str, dict[str, Curve]], maps: dict[str, Any]
) -> list[str]:
    named: Counter[int] = Counter()
    for incident in incidents:
        if incident.severity != "note" and isinstance(incident.ranks, list):
            named.update(incident.ranks)
    far: Counter[int] = Counter()
    for scores, _, ranks in maps.values():
        far.update(dict(zip(ranks, (~(scores.filled(0) < heat_map.FAR)).sum(axis=1).tolist(), strict=True)))
    names = {name for runs in curves.values() for name in runs}
    return sorted(names, key=lambda name: (-named[_number(name)], -far[_number(name)], _number(name), name))


def _most_important(incidents: list[Incident]) -> set[int]:
    """Pick incidents by priority: what stopped the run, the first of a kind and cause, bundles, then errors."""
    firsts = {(str(each.kind), str(each.cause)): index for index, each in reversed(list(enumerate(incidents)))}
    new = set(firsts.values())

    def order(index: int) -> tuple[bool, ...]:
        each = incidents[index]
        return each.action != "raise", index not in new, not each.bundle, each.severity != "error"

    return set(sorted(range(len(incidents)), key=order)[:_IN_FULL])


def _verdict(run: SavedRun, incident: Incident) -> dict[str, Any]:
    headline, _, body = text_of(incident).partition("\n")
    pictures = _pictures(run, incident)
    return {"severity": incident.severity, "headline": headline, "body": body.strip("\n"), "pictures": pictures}


def _pictures(run: SavedRun, incident: Incident) -> list[tuple[dict[str, Any], "Picture"]]:
    folder = run.bundles.get(str(incident.bundle))
    if folder is None or not incident.samples:
        return []
    from lightning_nanwatch.records.bundle import Bundle, BundleError  # This imports torch.
    from lightning_nanwatch.reporting.sample_picture import picture_of

    try:
        bundle = Bundle.read(folder)
        own = [sample for sample in incident.samples if sample["rank"] == bundle.rank and "step" not in sample]
        own = own[:_PICTURES_PER_INCIDENT]
        return [(sample, picture) for sample in own if (picture := picture_of(bundle, sample["position"]))]
    except BundleError as error:
        run.problems.append(str(error))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        run.problems.append(f"The sample in {folder} cannot be drawn ({type(error).__name__}: {error}).")
    return []

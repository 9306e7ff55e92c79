"""Builds the HTML report, one file that loads nothing and runs no script. It says what it left out for size."""

import base64
from collections import Counter
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
import matplotlib.style

from lightning_nanwatch.records.incident import Incident, name_ranks
from lightning_nanwatch.reporting.drawing.figures import MARKS
from lightning_nanwatch.reporting.drawing.panels import Panels
from lightning_nanwatch.reporting.event_reader import read_curves
from lightning_nanwatch.reporting.failed_records import failed_records
from lightning_nanwatch.reporting.saved_runs import SavedRun, text_of

if TYPE_CHECKING:
    from lightning_nanwatch.reporting.drawing.sample_picture import Picture

_IN_FULL = 20  # This many incidents of a run are shown in full. The others get a row in a table.
_ROWS = 1000
_PICTURES_PER_INCIDENT = 3


def render_page(runs: list[SavedRun]) -> str:
    """Return the page's HTML. Damaged curves and bundles are added to their run's ``problems``."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["png"] = lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}"
    environment.filters["ranks"] = lambda ranks: name_ranks(ranks) if ranks else ""
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    with matplotlib.style.context("default"):
        return template.render(sections=[_section(run) for run in runs], marks=MARKS)


def _section(run: SavedRun) -> dict[str, Any]:
    curves, problems = read_curves(run.folder)
    run.problems += problems
    in_full = _most_important(run.incidents)
    others = [incident for index, incident in enumerate(run.incidents) if index not in in_full]
    return {
        "run": run,
        "counts": Counter(str(incident.severity) for incident in run.incidents),
        "verdicts": [_verdict(run, run.incidents[index]) for index in sorted(in_full)],
        "rows": others[:_ROWS],
        "rows_left_out": len(others[_ROWS:]),
        "records": failed_records(run.incidents),
        "panels": Panels(curves, run.incidents_on_curves) if curves else None,
    }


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
    from lightning_nanwatch.reporting.drawing.sample_picture import picture_of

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

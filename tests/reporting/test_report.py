import base64
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli import main
from lightning_nanwatch.records.bundle import Bundle
from lightning_nanwatch.records.incident import Incident
from lightning_nanwatch.reporting.drawing import charts, figures, heat_maps
from lightning_nanwatch.reporting.drawing.rank_distances import FAR, departure
from lightning_nanwatch.reporting.incident_file import append
from lightning_nanwatch.reporting.loss_history import LossHistory
from lightning_nanwatch.reporting.saved_runs import find_runs
from tests.support.models import INF, NAN, Net, fit, spoiled
from tests.support.ranks import run_ranks

SAMPLE = {"rank": 1, "position": 2, "index": 77}


def log(folder, **values):
    values = {"kind": "nonfinite", "severity": "error", "ranks": [1], "step": 3, "message": "It broke."} | values
    append(folder / "nanwatch" / "incidents.jsonl", Incident(**values))
    return folder / "nanwatch" / "incidents.jsonl"


def write_curve(folder, run, values, tag="nanwatch/train_loss"):
    (folder / run).mkdir(parents=True)
    with (file := folder / run / "events.out.tfevents.1").open("wb") as stream:
        for step, value in enumerate(values):
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            RecordWriter(stream).write(Event(step=step, summary=summary).SerializeToString())
    return file


def write_bundle(folder, batch):
    log(folder, bundle="step_3", samples=[SAMPLE])
    (file := folder / "nanwatch" / "step_3" / "bundle.pt").parent.mkdir()
    Bundle(**{each.name: None for each in fields(Bundle)} | {"rank": 1, "batch": batch, "batch_size": 3}).write(file)
    return file


def cut(file):
    file.write_bytes(file.read_bytes()[:-30])


def page_of(folder):
    assert main(["report", str(folder), "--html"]) == 0
    return (folder / "nanwatch" / "report.html").read_text()


def pixels_of(png):
    return np.array(Image.open(io.BytesIO(png)))


def samples_in(page):
    return [pixels_of(base64.b64decode(each)) for each in re.findall(r'class="sample" src="[^,]*,([^"]*)', page)]


def losses(ranks, steps=300):
    return np.geomspace(2, 0.3, steps) * np.random.default_rng(0).lognormal(0, 0.1, (ranks, steps))


@pytest.mark.parametrize("path", ["", "run", "run/nanwatch", "run/nanwatch/incidents.jsonl"])
def test_any_path_to_the_run_gives_messages_and_curves(tmp_path, capsys, path):
    log(tmp_path / "run", count=4)
    write_curve(tmp_path / "run", "rank_0", [1, 2])
    assert main(["report", str(tmp_path / path)]) == 0
    assert capsys.readouterr().out == "It broke.\n  Count    4 times\n"
    assert main(["report", str(tmp_path / path), "--html"]) == 0
    page = tmp_path / "run/nanwatch/report.html"
    assert str(page) in capsys.readouterr().out and "<svg" in page.read_text()


def test_several_runs_are_told_apart(tmp_path, capsys):
    log(tmp_path / "a")
    write_curve(tmp_path / "b", "rank_0", [1])
    main(["report", str(tmp_path)])
    assert capsys.readouterr().out == f"== {tmp_path}/a ==\n\nIt broke.\n\n== {tmp_path}/b: no incidents ==\n"
    assert page_of(tmp_path).count("<section>") == 2


def test_no_incidents(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 0
    assert "No incidents" in capsys.readouterr().out
    assert "No incidents" in page_of(tmp_path)


def test_a_missing_folder_is_misuse(tmp_path, capsys):
    assert main(["report", str(tmp_path / "typo")]) == 2
    assert "typo" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["", "nanwatch/incidents.jsonl", "nanwatch/incidents.jsonl/page.html"])
def test_the_page_replaces_no_folder_and_no_log(tmp_path, target):
    file = log(tmp_path)
    assert main(["report", str(tmp_path), "--html", str(tmp_path / target)]) == 2
    assert "It broke." in file.read_text()


def test_json_stays_strict_with_a_damaged_log(tmp_path, capsys):
    with log(tmp_path).open("a") as file:
        file.write('{"schema": 1, "kind": "hang", "step": NaN}\n{"schema": 1, "ki')
    assert main(["report", str(tmp_path), "--json", "--html"]) == 0
    out, err = capsys.readouterr()
    assert [each["step"] for each in json.loads(out, parse_constant=pytest.fail)] == [3, None]
    assert "line 3, is truncated" in err and "report.html" in err


def test_printing_does_not_import_torch_even_to_check_a_bundle(tmp_path):
    cut(write_bundle(tmp_path, {}))
    code = "import sys; from lightning_nanwatch.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, "report", tmp_path], capture_output=True, text=True, check=True)
    assert "It broke." in done.stdout and "step_3 is truncated" in done.stderr


def test_page_of_a_real_run(tmp_path):
    fit(tmp_path, Net(), spoiled(0, guilty=0), log_every_n_steps=1)
    page = page_of(tmp_path)
    assert "Training stopped." in page and "rank 0: NaN at step 3" in page


def test_a_dirpath_apart_from_the_curves_is_one_run_even_after_a_move(tmp_path):
    def job(rank):
        for name, step in [("first", 1), ("second", 4)]:
            watch = NanWatch(dirpath=tmp_path / "job" / "incidents")
            fit(tmp_path / "job" / name, Net(), spoiled(rank, 0, step), [watch])

    run_ranks(job, 1)
    moved = (tmp_path / "job").rename(tmp_path / "moved")
    latest, earlier = find_runs(moved)
    assert (latest.folder, earlier.folder, earlier.incidents) == (moved / "second", moved / "first", [])
    assert [each.step for each in latest.incidents] == [1, 4]
    assert [each.step for each in latest.incidents_on_curves] == [4]
    assert main(["report", str(moved / "incidents"), "--html"]) == 0
    assert "<svg" in (moved / "incidents" / "report.html").read_text()
    shutil.rmtree(moved / "second")
    assert [each.folder for each in find_runs(moved / "incidents")] == [moved / "incidents"]


def test_users_text_stays_text(tmp_path):
    for _ in range(25):
        log(tmp_path, message="<script>\n<script>", summary="<script>", severity='"><script>', source="<script>")
    page = page_of(tmp_path)
    assert "<script" not in page and "&lt;script&gt;" in page and "://" not in page


def test_damaged_curves_and_bundle_leave_the_rest(tmp_path, capsys):
    cut(write_bundle(tmp_path, {"[0]": torch.rand(3, 1, 8, 8)}))
    cut(write_curve(tmp_path, "rank_1", [1, NAN, 1, 1]))
    write_curve(tmp_path, "rank_0", [1, 1, 1, 1])
    page = page_of(tmp_path)
    assert page.count("is truncated") == capsys.readouterr().err.count("is truncated") == 2
    assert "It broke." in page and "rank 1: NaN at step 1" in page and 'class="map"' in page


def test_a_damaged_value_is_not_drawn(tmp_path, capsys):
    file = write_curve(tmp_path, "rank_0", [1, 2])
    file.write_bytes(file.read_bytes().replace(np.float32(2).tobytes(), np.float32(NAN).tobytes()))
    assert "NaN at step 1" not in page_of(tmp_path)
    assert "truncated or damaged" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 600, 400), (20, 30, 3), (9, 9, 1)])
@pytest.mark.parametrize("stacked", [True, False])
def test_the_guilty_image_is_drawn_with_its_bad_pixel(tmp_path, shape, stacked):
    images = torch.zeros(3, *shape, dtype=torch.bfloat16)
    images[2].view(-1)[shape[1] + 3] = INF
    write_bundle(tmp_path, {"[0]": images} if stacked else {f"[0][{i}]": each for i, each in enumerate(images)})
    (picture,) = samples_in(page := page_of(tmp_path))
    assert 9 <= (picture == (255, 0, 255)).all(axis=2).sum() < picture[..., 0].size / 20
    assert "Dataset index 77" in page and "batch[0][2]" in page


def test_features_and_sequences_get_no_picture(tmp_path):
    write_bundle(tmp_path, {"[0]": torch.rand(3, 6), "[1]": torch.arange(3), "[2]": torch.rand(3, 20, 16)})
    assert not samples_in(page_of(tmp_path))


def test_a_big_run_stays_small_and_keeps_what_matters(tmp_path):
    for step in range(1000):
        log(tmp_path, step=step, action="skip")
    log(tmp_path, action="raise", message="The last straw.")
    for name, values in zip([*(f"rank_{r}" for r in range(10)), "band_median"], losses(11, 50), strict=True):
        write_curve(tmp_path, name, values)
    write_curve(tmp_path, "rank_700", losses(1, 50)[0] * 30)
    page = page_of(tmp_path)
    assert len(page) < 250_000 and "The last straw." in page and "rank 700" in page and "band median" in page


def test_a_long_curve_keeps_its_one_spike():
    values = np.ones(100_000)
    values[54_321] = 9
    axes = charts.draw({"rank_0": (np.arange(100_000), values)}, {"rank_0": "red"}, figures.StepAxis(0, 99_999), 1)
    assert len(charts.svg(axes)) < 30_000
    red = np.argwhere((pixels_of(figures.png(axes))[..., :3] == (255, 0, 0)).all(axis=2))
    assert np.ptp(red[:, 0]) > 200


def card_of(distances, steps):
    heat_map = heat_maps.of_ranks("loss", distances, steps, range(len(distances)))
    return heat_map, pixels_of(heat_maps.card(heat_map, figures.StepAxis(0, max(steps, default=0))))[..., :3]


@pytest.mark.parametrize("ranks", [2, 3, 64])
@pytest.mark.parametrize("shift", [0, -10])
@pytest.mark.parametrize("factor", [8, 0])
def test_only_the_bad_rank_departs(ranks, shift, factor):
    values = losses(ranks)
    assert departure(values + shift).max() < FAR
    values[1, 200:] *= factor
    far = departure(values + shift) >= FAR
    assert far[1, 200:].mean() > 0.5 and not far[1, :200].any() and not np.delete(far, 1, axis=0).any()


def test_nan_inf_and_absent_stay_distinct():
    scores = departure(np.ma.array([[1, NAN, -INF, 1], [1, 1, NAN, 5]], mask=[[0, 0, 0, 0], [0, 0, 0, 1]]))
    np.testing.assert_equal(scores.filled(-1), [[0, NAN, INF, 0], [0, 0, NAN, -1]])


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (5, 1), (2, 0)])
@pytest.mark.parametrize("value", [0.0, NAN])
def test_degenerate_maps_are_drawn(shape, value):
    assert card_of(departure(np.full(shape, value)), range(shape[1]))[1].shape[1] == 900


@pytest.mark.parametrize("shape", [(2, 100_000), (1024, 500)])
def test_one_bad_cell_is_visible_and_named(shape):
    scores = np.zeros(shape)
    scores[-1, 333] = NAN
    heat_map, pixels = card_of(scores, range(shape[1]))
    assert (pixels[:-100] == (200, 0, 200)).all(axis=2).sum() >= 16 and heat_map.finding == f"rank {shape[0] - 1}: NaN"


def test_a_cell_lies_at_its_step_however_unevenly_the_steps_were_logged():
    steps = [*range(0, 100, 50), *range(100, 132), 1000]
    scores = np.zeros((2, len(steps)))
    scores[1, steps.index(120)] = NAN
    pixels = card_of(scores, steps)[1][:-100]
    calm, bad = (np.argwhere((pixels == colour).all(axis=2))[:, 1] for colour in [(232, 239, 246), (200, 0, 200)])
    assert (bad.mean() - calm.min()) / np.ptp(calm) == pytest.approx(0.12, abs=0.01)


def test_a_rank_that_only_caught_the_nan_is_not_named(tmp_path):
    log(tmp_path, stage="train", world_size=3)
    for rank in range(3):
        write_curve(tmp_path, f"rank_{rank}", [1, 1, 1, NAN, 1])
    assert 'against its peers</strong> <span class="finding">rank 1: NaN<' in page_of(tmp_path)


def test_of_two_ranks_the_one_that_no_incident_names_is_never_coloured():
    values = losses(2)
    values[1, 200:] *= np.geomspace(0.9, 0.05, 100)
    distances = departure(values, suspect=1)
    assert not distances[0].any() and (distances[1, 280:] > FAR).all()


def test_a_layers_name_stays_text_and_its_onset_gets_a_close_up(tmp_path):
    name = "<script>$\\frac$"
    log(tmp_path, kind="rank_outlier", severity="warning", stage="train", step=60, onset=50, module=name, world_size=2)
    for rank in range(2):
        write_curve(tmp_path, f"rank_{rank}", losses(2, 200)[rank], f"nanwatch_layers/grad_norm/{name}")
    page = page_of(tmp_path)
    assert "<script" not in page and page.count("&lt;script&gt;$\\frac$</text>") == 2 and "Close-up" in page


def test_the_heat_map_needs_neither_the_users_latex_nor_their_font(caplog):
    history = LossHistory()
    for step in range(40):
        history.add(step, np.array([1.0, 1.0 + step]))
    plain = history.painter()()
    with matplotlib.rc_context({"text.usetex": True, "font.family": "No Such Font"}):
        assert history.painter()() == plain
    assert not caplog.records

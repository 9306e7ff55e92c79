"""Files that earlier releases have written still load and resume."""

import pickle

import torch

import lightning_nanwatch as nanwatch
from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli import main
from tests.support.marks import on_recent_lightning
from tests.support.models import Net, alarms, fit, spoiled
from tests.support.ranks import ROOT, launch

STORED = ROOT / "tests" / "fixtures" / "format_1"


def test_pickled_callbacks_keep_their_options_and_guard_a_run(tmp_path):
    pack, *parts = pickle.loads((STORED / "callbacks.pkl").read_bytes())
    assert isinstance(pack, NanWatch) and len(parts) == 8
    for index, callbacks in enumerate(([pack], parts)):
        assert fit(tmp_path / str(index), Net(), spoiled(0, 0), callbacks).error is None
        assert [(each.kind, each.action) for each in alarms(tmp_path / str(index))] == [("nonfinite", "skip")]


@on_recent_lightning
def test_a_saved_config_resumes_its_checkpoint(tmp_path):
    arguments = ["--config", STORED / "config.yaml", "--ckpt_path", STORED / "digits.ckpt", "--trainer.max_epochs", 2]
    arguments += ["--trainer.default_root_dir", tmp_path]
    (ended,) = launch(lambda rank: main(["fit", *map(str, arguments)]), world=1)
    assert ended.value == 0, ended.error or ended.output
    before, after = (torch.load(each) for each in (STORED / "digits.ckpt", next(tmp_path.rglob("*.ckpt"))))
    assert after["global_step"] == 2 * before["global_step"]
    assert after["callbacks"]["NanWatch"]["skips"] == 2 * before["callbacks"]["NanWatch"]["skips"] > 0


def test_callbacks_pickled_beside_format_2_keep_every_option():
    stored = pickle.loads((STORED.with_name("format_2") / "callbacks.pkl").read_bytes())
    pack = NanWatch(
        "skip",
        True,
        900.0,
        on_spike="skip",
        track=["val_loss"],
        silence=["shared_rng"],
        fatal=["duplicate_data"],
        max_consecutive_skips=7,
        snapshot_every_n_steps=9,
        max_bundles=2,
        diagnosis_timeout=30,
        watch_layers=True,
    )
    expected = [
        pack,
        nanwatch.FiniteGuard("skip", max_rollbacks=3, checkpoint_on_stop=False, diagnose=False),
        nanwatch.RankCurves(["val_loss"], max_rank_runs=4),
        nanwatch.BatchSplitCheck(min_batch_size=2),
        nanwatch.DivergenceMonitor("skip", max_skip_share=0.5),
        nanwatch.ReplicaCheck(every_n_steps=20),
        nanwatch.DeviceCheck(every_n_steps=30),
        nanwatch.HangWatchdog(800),
        nanwatch.SyncBatchNorm(),
    ]
    assert [(type(each), each.settings) for each in stored] == [(type(each), each.settings) for each in expected]


def test_a_callback_pickles_only_its_options():
    watch = NanWatch("skip")
    watch.load_state_dict({"skips": 3})
    assert vars(pickle.loads(pickle.dumps(watch))) == {"settings": watch.settings}

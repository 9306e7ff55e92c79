"""Which index a sample gets, and where its record is loaded again."""

import json
import os

import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info

from lightning_nanwatch import NanWatch
from lightning_nanwatch.cli import main
from lightning_nanwatch.utils.batches import copied
from tests.support.models import NAN, Ready, alarms, fit, hooks, the_alarm
from tests.support.ranks import launch, run_ranks
from tests.support.records import OnRecords, in_order, named, records

BAD = torch.full((6,), NAN)


@pytest.mark.parametrize("fault", ["nan", "unreadable"])
def test_a_loader_with_workers_never_loads_or_collates_in_the_training_process(tmp_path, fault):
    def job(rank):
        trainer = os.getpid()

        def note_place():
            if os.getpid() == trainer:
                (tmp_path / "in the training process").touch()

        class Opened(Ready):
            def __getitem__(self, index):
                note_place()
                if (fault, index) == ("unreadable", 37):
                    raise OSError("truncated")
                return self.handle[index]

        def open_handle(_):
            get_worker_info().dataset.handle = get_worker_info().dataset.items

        def backwards(rows):
            note_place()
            return default_collate(rows[::-1])

        data = in_order(
            Opened(records(x={37: BAD})), rank, num_workers=1, collate_fn=backwards, worker_init_fn=open_handle
        )
        fit(tmp_path, OnRecords(), data)

    launch(job)
    assert [index for index, _ in named(the_alarm(tmp_path))] == [37]
    assert not (tmp_path / "in the training process").exists()


def test_a_copy_of_a_record_does_not_hold_the_storage_that_it_is_a_view_of():
    record = copied({"x": torch.zeros(1000, 4)[7], "name": ["a"]})
    assert record["x"].untyped_storage().nbytes() == 16 and record["name"] == ["a"]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_second_iterator_of_the_users_does_not_change_the_index(tmp_path, persistent):
    def job(_):
        def peek(trainer, module, batch, batch_idx):
            if batch_idx == 0:
                module.partners = iter(trainer.train_dataloader)
            next(module.partners, None)

        torch.manual_seed(0)
        rows = records(x=dict.fromkeys(range(5, 96, 9), BAD))
        data = DataLoader(rows, 8, shuffle=True, num_workers=int(persistent), persistent_workers=persistent)
        fit(tmp_path, OnRecords(), data, [NanWatch("skip", max_skip_share=1), hooks(on_train_batch_start=peek)])

    run_ranks(job, 1)
    found = [sample for each in alarms(tmp_path) for sample in named(each)]
    assert len(found) >= 3 and all(name == f"scan_{index}.npy" for index, name in found)


@pytest.mark.parametrize(("ahead", "index"), [(0, 37), (1, None)])
def test_a_loader_that_reads_ahead_gives_no_index(tmp_path, ahead, index):
    class Prefetching(DataLoader):
        def __iter__(self):
            waiting = []
            for batch in super().__iter__():
                waiting.append(batch)
                if len(waiting) > ahead:
                    yield waiting.pop(0)
            yield from waiting

    run_ranks(lambda _: fit(tmp_path, OnRecords(), Prefetching(records(x={37: BAD}), 8)), 1)
    assert named(the_alarm(tmp_path)) == [(index, "scan_37.npy")]


@pytest.mark.parametrize(
    ("data", "index"), [(lambda rows: Subset(Subset(rows, range(10, 90)), range(8, 72)), 19), (list, 37)]
)
def test_the_report_gives_the_index_under_any_subset(tmp_path, capsys, data, index):
    run_ranks(lambda rank: fit(tmp_path, OnRecords(), in_order(data(records(x={37: BAD})), rank)))
    assert main(["report", str(tmp_path), "--samples"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert (listed["index"], listed["source_index"]) == (index, 37)

"""The pure judges of batches."""

import random

from lightning_nanwatch.checks.data_split.judge_batches import UnequalSizes, UnlikeStructures
from lightning_nanwatch.checks.data_split.judge_samplers import Contents, Split, judge_splits
from lightning_nanwatch.records.table import Table


def test_one_even_step_restarts_the_count_of_unequal_batches():
    judge, apart, even = (
        UnequalSizes(2),
        Table.of(batch_size=[8, 2], last=[0, 0]),
        Table.of(batch_size=[8, 8], last=[0, 0]),
    )
    assert not any(judge.judge(table) for table in [apart, apart, even] * 20 + [apart, apart])
    assert judge.judge(apart).ranks == [1]


def test_a_dataset_whose_rows_one_rank_cannot_read_is_not_taken_for_a_duplicate():
    def reads_all(rows):
        contents = Contents(60, rows)
        return Split(contents, contents, None, 0, None, with_replacement=False, reads_all=True)

    assert judge_splits({0: reads_all((1, 2)), 1: reads_all((1, 2))}).kind == "duplicate_data"
    assert judge_splits({0: reads_all((1, 2)), 1: reads_all(())}) is None


def test_structures_are_reported_only_if_they_go_with_the_rank():
    def firing_steps(structures):
        judge = UnlikeStructures()
        return [step for step, each in enumerate(structures) if judge.judge(Table.of(structure=each))]

    assert firing_steps([[1, 1, 2]] * 20) == [5]
    assert firing_steps([[1, 1]] * 20) == []
    draw = random.Random(0)
    for world in [2, 3, 64] * 30:
        share = draw.random()
        assert firing_steps([[draw.random() < share for _ in range(world)] for _ in range(50)]) == []

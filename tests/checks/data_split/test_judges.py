"""The pure judges of batches."""

from lightning_nanwatch.checks.data_split.judge_batches import UnequalSizes
from lightning_nanwatch.records.table import Table


def test_one_even_step_restarts_the_count_of_unequal_batches():
    judge, apart, even = (
        UnequalSizes(2),
        Table.of(batch_size=[8, 2], last=[0, 0]),
        Table.of(batch_size=[8, 8], last=[0, 0]),
    )
    assert not any(judge.judge(table) for table in [apart, apart, even] * 20 + [apart, apart])
    assert judge.judge(apart).ranks == [1]

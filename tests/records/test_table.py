"""The table and its checksums."""

import numpy as np
import pytest

from lightning_nanwatch.records.table import Checksums, Table, checksum_weights


def test_any_changed_word_invalidates_its_row_and_no_other():
    generator, checksums = np.random.default_rng(0), Checksums(12, 5)
    for _ in range(300):
        words = generator.integers(-(2**31), 2**31, (5, 13)).astype(np.int32)
        words[:, -1] = checksums.first_tag + np.arange(5)
        words[:, -1] = (words * checksum_weights(12)).sum(1, dtype=np.int32)
        assert checksums.invalid_rows(words) == []
        assert checksums.invalid_rows(words[[1, 0, 2, 3, 4]]) == [0, 1]
        assert checksums.invalid_rows(words * 0) == checksums.invalid_rows(words * 2) == list(range(5))
        row, damaged = int(generator.integers(5)), words.copy()
        damaged.view(np.uint32)[row, generator.integers(13)] ^= np.uint32(1 << int(generator.integers(32)))
        assert checksums.invalid_rows(damaged) == [row]
        checksums.advance()
        assert checksums.invalid_rows(words) == list(range(5))


@pytest.mark.parametrize("world", [1, 2, 8, 9])
def test_a_columns_extremes_are_nan_if_any_value_is(world):
    generator = np.random.default_rng(0)
    for _ in range(200):
        values = generator.normal(size=(2, world)).astype(np.float32)
        for _ in range(generator.integers(3)):
            values[generator.integers(2), generator.integers(world)] = generator.choice([np.nan, np.inf, -np.inf])
        table = Table.of(a=values[0], b=values[1])
        for name, column in zip("ab", values, strict=True):
            np.testing.assert_equal((table.low(name), table.high(name)), (column.min(), column.max()))
            assert table.finite(name) == np.isfinite(column).all()

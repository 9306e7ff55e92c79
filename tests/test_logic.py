"""Seeded property tests of the pure logic, and the stored incident log."""

import pickle
import random
import subprocess
import sys
from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from lightning_nanwatch import FiniteGuard, Incident, NanWatch, NanWatchError, read_incidents
from lightning_nanwatch.capture.step import Flag
from lightning_nanwatch.checks.data_split.judge_batches import UnequalSizes
from lightning_nanwatch.checks.nonfinite.judge import first_failures
from lightning_nanwatch.engine.skips import SkipBudget
from lightning_nanwatch.records.table import Checksums, Table, checksum_weights
from lightning_nanwatch.reporting import incident_file
from lightning_nanwatch.reporting.message import render
from lightning_nanwatch.utils.batches import batch_size, leaves, map_tensors
from lightning_nanwatch.utils.fingerprint import tensor_hash
from lightning_nanwatch.utils.random_state import RandomState
from tests.models import Net, batches, fit
from tests.ranks import launch

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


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


def test_one_even_step_restarts_the_count_of_unequal_batches():
    judge, apart, even = (
        UnequalSizes(2),
        Table.of(batch_size=[8, 2], last=[0, 0]),
        Table.of(batch_size=[8, 8], last=[0, 0]),
    )
    assert not any(judge.judge(table) for table in [apart, apart, even] * 20 + [apart, apart])
    assert judge.judge(apart).ranks == [1]


def test_a_random_state_gives_the_same_draws_again():
    """Python and NumPy both keep every second Gaussian in a cache, outside the generator's words."""
    choices, cpu = random.Random(0), torch.device("cpu")
    draws = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.randn(()).item()]
    for _ in range(300):
        state, draw = RandomState.take(cpu), choices.choice(draws)
        first = draw()
        state.apply(cpu)
        assert draw() == first


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8])
def test_the_hash_sees_one_changed_element_and_a_swap(dtype):
    generator = random.Random(0)
    base = torch.arange(100).to(dtype)
    assert len({int(tensor_hash(torch.full((4,), value).to(dtype))) for value in (0, 1, 2)}) == 3
    for _ in range(100):
        changed, swapped, (a, b) = base.clone(), base.clone(), generator.sample(range(100), 2)
        changed[a] += 1
        swapped[[a, b]] = base[[b, a]]
        assert tensor_hash(changed) != tensor_hash(base) == tensor_hash(base.clone()) != tensor_hash(swapped)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_batch_size_of_common_layouts(size):
    x, y = torch.zeros(size, 3, 4, 4), torch.zeros(size, dtype=torch.long)
    images = [torch.zeros(3, 4, 4)] * size
    targets = [{"boxes": torch.zeros(7, 4), "labels": torch.zeros(7), "image_id": torch.tensor(1)}] * size
    layouts = [x, (x, y), [x, x], ([x, x], y), Pair(x, y), Frozen(x), UserDict(x=x, y=y), (images, targets)]
    layouts += [{"text": ["a"] * size}, {"x": x, "y": y, "mask": torch.zeros(9, 9), "step": torch.tensor(1)}]
    for layout in layouts:
        assert batch_size(layout) == size, layout
        twin = map_tensors(layout, lambda _, tensor: tensor + 1)
        assert type(twin) is type(layout)
        assert [path for path, _ in leaves(twin)] == [path for path, _ in leaves(layout)]
    assert not x.any()
    assert batch_size(torch.zeros(11, size), drawn=size) == size


def test_ranks_that_fail_after_a_collective_has_spread_it_are_not_blamed():
    generator = random.Random(1)
    for _ in range(200):
        world, era = generator.randint(2, 9), generator.randint(0, 4)
        guilty = set(generator.sample(range(world), generator.randint(1, world - 1)))
        flags = {
            rank: [Flag("forward", 0, each, True, True) for each in range(era + (rank not in guilty), 5)]
            + [Flag("loss", 0, 5)]
            for rank in range(world)
        }
        assert first_failures(flags)[0].keys() == guilty


def test_skips_never_exceed_their_budget():
    generator = random.Random(2)
    for _ in range(50):
        budget, history, rate = SkipBudget(3, 0.1), [], generator.random() / 4
        for _ in range(400):
            history.append(generator.random() < rate and budget.refusal() is None)
            budget.note(history[-1])
        assert max(sum(history[start : start + 100]) for start in range(400)) <= 10
        assert max(sum(history[start : start + 4]) for start in range(400)) <= 3


def test_a_truncated_log_keeps_its_whole_lines_and_can_be_added_to(tmp_path):
    log, first, second = tmp_path / "incidents.jsonl", Incident("hang", step=1), Incident("nonfinite", step=2)
    log.write_text(first.to_json() + "\n" + second.to_json()[:30])
    incident_file.append(log, second)
    incident_file.amend(log, first, replace(first, count=5))
    with pytest.warns(UserWarning, match="line 2, is truncated"):
        assert read_incidents(tmp_path) == [replace(first, count=5), second]
    with pytest.raises(FileNotFoundError, match="no incident log"):
        read_incidents(tmp_path / "missing")


def test_the_error_survives_pickling_and_messages_hold_no_control_characters():
    incident = Incident("nonfinite", "NaN in \x1b[2Jx", severity="error", details={"Origin": "a\rb"})
    assert pickle.loads(pickle.dumps(NanWatchError(incident))).incident == incident
    assert render(incident).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"on_nonfinite": "stop"}, "'raise', 'skip'"),
        ({"silence": ["nan"]}, "The kinds are: nonfinite"),
        ({"silence": ["hang"], "fatal": ["hang"]}, "both"),
        ({"max_skip_share": 5}, "between"),
        ({"track": [1]}, "list of names"),
        ({"dirpath": "s3://bucket"}, "local folder"),
    ],
)
def test_bad_options_name_the_cause(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        NanWatch(**options)


def test_the_same_part_twice_is_refused(tmp_path):
    (only,) = launch(lambda rank: fit(tmp_path, Net(), batches(rank), [FiniteGuard(), FiniteGuard("skip")]), 1)
    assert "more than one" in only.error
    assert "FiniteGuard" in only.error


def test_importing_the_package_is_free():
    code = "import sys, lightning_nanwatch as n; n.read_incidents; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)

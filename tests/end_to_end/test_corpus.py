"""Every program of the corpus, bare and watched. The programs of one file share their processes."""

import contextlib
import sys

import pytest
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatchError
from tests.end_to_end.corpus import (  # noqa: F401
    checkpoints,
    data,
    gradients,
    loaders,
    losses,
    optimizers,
    script_loops,
    script_models,
    state,
    warnings,
)
from tests.end_to_end.corpus.harness import PROGRAMS, compare
from tests.support.marks import on_recent_torch
from tests.support.models import Net, Ready, batches, spoiled


@pytest.fixture(scope="module")
def differences_of(tmp_path_factory):
    found = {}

    def look_up(name):
        if name not in found:
            kind = PROGRAMS[name].__module__, PROGRAMS[name].ranks
            group = [each for each in PROGRAMS.values() if (each.__module__, each.ranks) == kind]
            found.update({each.__name__: [f"The ranks crashed or hung. See the test of {name}."] for each in group})
            found.update(compare(group, tmp_path_factory.mktemp("corpus")))
        return found[name]

    return look_up


def marks_of(program):
    is_long = program.__module__.endswith((".losses", ".script_models"))
    marks = [pytest.mark.slow] * is_long + [on_recent_torch] * ("complex" in program.__name__)
    if "its_locals" in program.__name__ and sys.version_info < (3, 11):
        marks.append(pytest.mark.skip(reason="the profiler that counts calls refills locals()"))
    return marks


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(each)) for name, each in PROGRAMS.items()])
def test_the_program_is_untouched_and_quiet(differences_of, name):
    assert not (found := differences_of(name)), "\n".join(found)


def test_the_comparison_notices_a_run_that_differs(tmp_path):
    def program(job):
        (job.folder / "result.txt").write_text(str(job.watched))
        own = spoiled(0, 0) if job.watched else batches(0)
        with contextlib.suppress(NanWatchError):
            job.fit(model := Net(dropout=0.5), own)
        return model

    program.ranks, program.warns = 1, set()
    found = "\n".join(compare([program], tmp_path)["program"])
    assert all(words in found for words in ("their weights", "their random state", "their files", "NaN loss"))


def test_the_comparison_notices_an_extra_call_in_a_worker_and_an_object_that_is_kept(tmp_path):
    kept = []

    def program(job):
        loader = DataLoader(Ready(batches(0)), batch_size=None, num_workers=1)
        if job.watched:
            kept.append(loader)
            list(loader)
        return job.fit(Net(), loader)

    program.ranks, program.warns = 1, set()
    found = "\n".join(compare([program], tmp_path)["program"])
    assert "__getitem__, in a worker': 6} more" in found
    assert "objects after the run" in found and "'DataLoader': 1" in found

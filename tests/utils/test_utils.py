"""Random state, hashes and batch layouts."""

import random
import threading
import weakref
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lightning_nanwatch.utils.batches import batch_size, leaves, map_tensors
from lightning_nanwatch.utils.fingerprint import tensor_hash
from lightning_nanwatch.utils.patches import Patches
from lightning_nanwatch.utils.random_state import RandomState, own_draws_undone
from lightning_nanwatch.utils.small_tensors import SmallTensors

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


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


def test_each_tensor_gets_its_own_norm_however_the_list_changes():
    chance, join = random.Random(0), SmallTensors(torch.device("cpu"))
    shapes = [(), (0,), (3,), (2, 3), (3000,)]
    for _ in range(30):
        kinds = [(chance.choice(shapes), chance.choice([torch.float32, torch.float16])) for _ in range(2)]
        picked = [chance.choice(kinds) for _ in range(chance.choice([0, 6, 200, 200, 300]))]
        tensors = [torch.randn(shape).to(dtype) for shape, dtype in picked]
        for _ in range(2):
            norms, places = join.norms(tensors)
            assert sorted(places) == list(range(len(tensors)))
            assert norms.tolist() == pytest.approx([float(tensors[each].float().norm()) for each in places], rel=1e-5)


def test_a_wrapper_that_a_cache_has_kept_passes_calls_on_and_keeps_nothing_of_the_run():
    class Owner:
        def first(self):
            return 1

        second = first

    def around(original, *args):
        return original(*args) + 1

    owner = Owner()
    with Patches() as patches:
        patches.wrap(owner, "first", around)
        patches.wrap_on_class(Owner, "second", around)
        cached = [owner.first, owner.second]
        assert [each() for each in cached] == [2, 2]
    held = weakref.ref(around)
    del around
    assert held() is None and [each() for each in cached] == [1, 1]


def test_the_users_wrap_around_ours_on_a_class_is_kept():
    class Owner:
        def value(self):
            return 1

    with Patches() as patches:
        patches.wrap_on_class(Owner, "value", lambda original, owner: original(owner) + 1)
        ours = Owner.value
        Owner.value = lambda owner: ours(owner) * 10
    assert Owner().value() == 10


def test_wraps_that_are_undone_out_of_order_leave_nothing():
    class Owner:
        def work(self):
            return 1

    owner, first, second = Owner(), Patches(), Patches()
    for patches in (first, second):
        patches.wrap(owner, "work", lambda original: original() + 1)
    first.close()
    assert owner.work() == 2
    second.close()
    assert vars(owner) == {}


def test_only_a_threads_own_draws_are_undone():
    def log(draws):
        with own_draws_undone():
            has_begun.set()
            may_end.wait(10)
            [random.uniform(0, 1) for _ in range(draws)]

    for draws in (0, 3):
        has_begun, may_end = threading.Event(), threading.Event()
        (thread := threading.Thread(target=log, args=(draws,))).start()
        has_begun.wait(10)
        random.random()
        expected = random.getstate()
        may_end.set()
        thread.join()
        assert random.getstate() == expected


@pytest.mark.parametrize("later_draws", [0, 1])
def test_no_other_thread_gets_its_numbers_again(later_draws):
    def log():
        with own_draws_undone():
            random.random()
            has_drawn.set()
            may_end.wait(10)
            [random.random() for _ in range(later_draws)]

    has_drawn, may_end = threading.Event(), threading.Event()
    (thread := threading.Thread(target=log)).start()
    has_drawn.wait(10)
    number = random.random()
    may_end.set()
    thread.join()
    assert number not in [random.random() for _ in range(4)]

"""A checkpoint whose keys have a wrapper's prefix."""

import random
from contextlib import suppress

import pytest
import torch
from torch import nn

from lightning_nanwatch.attach.mistakes import differing_prefixes
from tests.support.models import alarms, the_alarm
from tests.support.records import line_of, number_of
from tests.support.scripts import launch_script, mlp, run_script, train


def saved(prefix="module."):
    return {prefix + key: value for key, value in mlp().state_dict().items()}


def test_a_lenient_load_that_matches_no_key_is_a_warning_with_its_line(tmp_path):
    def script(_):
        (model := mlp()).load_state_dict(saved("_orig_mod."), strict=False)  # the load
        train(model)

    run_script(script, tmp_path, 1)
    incident = the_alarm(tmp_path)
    assert (incident.kind, incident.severity) == ("checkpoint_mismatch", "warning")
    assert number_of(incident.source) == number_of(line_of("the load", __file__))
    assert "removeprefix('_orig_mod.')" in incident.message


def test_a_strict_load_keeps_its_own_error_and_is_explained(tmp_path):
    (done,) = launch_script(lambda _: nn.DataParallel(mlp()).load_state_dict(saved("")), tmp_path, 1)
    assert "Missing key(s)" in done.error
    assert the_alarm(tmp_path).severity == "error" and "'module.' + key" in the_alarm(tmp_path).message


def test_a_script_that_tries_again_or_loads_a_part_is_left_in_peace(tmp_path):
    def script(_):
        model = mlp()
        with suppress(RuntimeError):
            model.load_state_dict(saved())
        model.load_state_dict(saved(), strict=False)
        model.load_state_dict(saved(""))
        model.load_state_dict({"0.bias": torch.zeros(16), "other.weight": torch.zeros(1)}, strict=False)
        model.load_state_dict({"lora.a": torch.zeros(1)}, strict=False)
        train(model)

    run_script(script, tmp_path, 1)
    assert not alarms(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_the_prefixes_that_are_found_make_the_keys_match(seed):
    draw = random.Random(seed)
    keys = [f"{part}{at}.{kind}" for at, part in enumerate(draw.choices("abc", k=5)) for kind in ("weight", "bias")]
    own, loaded = draw.sample(["", "module.", "_orig_mod.", "_orig_mod.module.", "model.module."], 2)
    ours, theirs = ([prefix + key for key in keys] for prefix in (own, loaded))
    add, remove = differing_prefixes(ours, theirs)
    assert [add + key.removeprefix(remove) for key in theirs] == ours
    assert differing_prefixes(ours, ours[:3]) is None

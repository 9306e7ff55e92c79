"""Which layer is named, on seeded histories."""

import random

import numpy as np
import pytest

from lightning_nanwatch.layers.blocks import MOST_BLOCKS, grouped
from lightning_nanwatch.layers.departure import exploded_weights, from_past, from_peers, has_peer_moved
from lightning_nanwatch.layers.history import GRADIENT, OUTPUT, PEAK, TOTAL_NAMES, TOTALS, WEIGHTS, History, Reading
from lightning_nanwatch.layers.words import of_float16

NAMES = tuple(f"blocks.{index}" for index in range(8))
LOOKS = (1, 2, 4, 8, 16, 32, 64, 96, 105, 106, 107, 108, 109)


def history(seed, signals=(OUTPUT, GRADIENT, WEIGHTS), **factors):
    """110 steps of noise. Each of ``factors`` gives a signal's factors from the steps since step 100."""
    chance, made = np.random.default_rng(seed), History()
    for step in range(110):
        for signal in (TOTALS, *signals):
            if signal in (TOTALS, GRADIENT) or step in LOOKS:
                names = TOTAL_NAMES if signal == TOTALS else NAMES
                noise = chance.lognormal(0, 0.15 if signal in (TOTALS, GRADIENT) else 0.03, len(names))
                factor = factors.get(signal, lambda _: 1)(max(step - 99, 0))
                made.add(signal, step, Reading(names, noise * factor))
    return made


def from_layer(first, growth):
    return lambda steps: np.where(np.arange(8) >= first, growth**steps, 1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("growth", [1.3, 0.7])
def test_the_first_output_that_leaves_its_peers_is_named(seed, growth):
    own = history(seed, output=from_layer(seed, growth), gradient=lambda steps: growth**steps)
    found = from_peers(own, [history(seed + 100), history(seed + 200)])
    assert (found.signal, found.module) == (OUTPUT, NAMES[seed])
    assert 96 <= found.onset <= 103


@pytest.mark.parametrize("signal", [OUTPUT, GRADIENT])
@pytest.mark.parametrize("growth", [1.3, 0.7])
def test_of_two_ranks_the_one_whose_layer_left_its_past_has_moved(signal, growth):
    faulty = history(
        0,
        (OUTPUT, GRADIENT) if signal == OUTPUT else (GRADIENT,),
        **{signal: lambda steps: np.where(np.arange(8) == 3, growth**steps, 1)},
    )
    healthy = history(1, (OUTPUT, GRADIENT) if signal == OUTPUT else (GRADIENT,))
    assert has_peer_moved(healthy, faulty) and not has_peer_moved(faulty, healthy)


@pytest.mark.parametrize("seed", range(8))
def test_a_gap_that_was_always_there_gives_way_to_a_new_one(seed):
    own = history(seed, output=lambda steps: 1.6 * from_layer(5, 1.3)(steps))
    assert from_peers(own, [history(seed + 100)]).module == "blocks.5"


@pytest.mark.parametrize("seed", range(8))
def test_the_first_output_that_leaves_its_past_is_named(seed):
    found = from_past(history(seed, output=from_layer(seed, 1.5), totals=lambda steps: 1.5**steps))
    assert found.module == NAMES[seed]
    assert 97 <= found.onset <= 105


@pytest.mark.parametrize("seed", range(20))
def test_noise_names_no_layer_and_nor_does_a_loss_that_only_changes_its_scale(seed):
    own = history(seed, totals=lambda steps: 100 if steps else 1, gradient=lambda steps: 100 if steps else 1)
    assert from_past(own) is exploded_weights(own) is from_peers(own, [history(seed + 100)]) is None


@pytest.mark.parametrize("seed", range(5))
def test_without_outputs_the_weights_or_the_gradients_name_the_layer(seed):
    def only_layer_3(steps):
        return np.where(np.arange(8) == 3, 1.4**steps, 1)

    signals = (GRADIENT, WEIGHTS)
    assert from_past(history(seed, signals, weights=only_layer_3)).module == "blocks.3"
    peers = [history(seed + 100, signals)]
    assert from_peers(history(seed, signals, gradient=only_layer_3), peers).module == "blocks.3"
    backward = history(seed, signals, gradient=lambda steps: np.where(np.arange(8) <= 3, 1.4**steps, 1))
    assert from_peers(backward, peers).module == "blocks.3"


def test_the_output_that_is_closest_to_overflow_is_worded():
    assert of_float16(history(0, (PEAK,)), is_wanted=False) is None
    words = of_float16(history(0, (PEAK,), peak=lambda steps: np.where(np.arange(8) == 2, 2.8**steps, 1)), False)
    assert "blocks.2" in words and "at step 109" in words and "65,504" in words


@pytest.mark.parametrize("seed", range(30))
def test_any_model_has_a_bounded_number_of_blocks_that_hold_their_layers(seed):
    chance = random.Random(seed)
    widths = [chance.choice([1, 3, 12, 200]) for _ in range(4)]
    paths = {tuple(chance.randrange(each) for each in widths[: chance.randint(1, 4)]) for _ in range(20 * seed + 1)}
    layers = [".".join(map(str, path)) for path in sorted(paths)]
    blocks = grouped(layers)
    assert 0 < len(set(blocks.values())) <= MOST_BLOCKS and all(blocks.values())
    assert all(f"{layer}.".startswith(f"{block}.") or " to " in block for layer, block in blocks.items())
    assert len(layers) > MOST_BLOCKS or list(blocks.values()) == layers

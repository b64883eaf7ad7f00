"""A mask with one value for each switch of a MultiBinary never forces a switch that it means to allow."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary

from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import EnvApiError

LAMPS = MultiBinary(3)
FREE, OFF, ON = [True, True], [True, False], [False, True]


@pytest.mark.parametrize(
    ("mask", "allowed"),
    [
        (np.array([True, False, True]), FREE + OFF + FREE),
        ([False, False, True], OFF + OFF + FREE),
        (np.int8([2, 0, 1]), FREE + OFF + ON),
        (np.int8([1, 0, 1]), ON + OFF + ON),
        ([2, 0, 1], FREE + OFF + ON),
        ([0, 0, 0], OFF * 3),
        ([0, 1, 1, 1, 1, 0], ON + FREE + OFF),
    ],
)
def test_bools_allow_and_gymnasiums_codes_force(mask, allowed):
    assert masks.checked(LAMPS, 6, mask).tolist() == allowed
    assert masks.checked_batch(LAMPS, (2, 6), np.stack([mask] * 2), np.arange(2)).tolist() == [allowed] * 2
    nested = masks.checked(Dict(a=LAMPS, b=Discrete(2)), 8, {"a": mask, "b": [0, 1]})
    assert nested.tolist() == allowed + ON


@pytest.mark.parametrize("mask", [[1, 0, 1], np.float32([1, 0, 1]), np.uint8([1, 1, 1])])
def test_other_zeros_and_ones_are_refused(mask):
    with pytest.raises(EnvApiError, match="a 1 could allow a switch or force it on"):
        masks.checked(LAMPS, 6, mask)


def test_a_first_mask_of_codes_that_leaves_no_choice_is_refused():
    for mask in (np.int8([1, 0, 1]), (np.int8([1, 0, 1]), np.int8([0, 0, 1]))):
        with pytest.raises(EnvApiError, match="as int8 for a MultiBinary"):
            masks.is_masked(LAMPS, mask)
    assert all(masks.is_masked(LAMPS, mask) for mask in (np.int8([1, 0, 2]), [True] * 3, np.ones(6, np.int8)))

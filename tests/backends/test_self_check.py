import jax
import numpy as np
import pytest

from ppo_jax.backends import self_check
from ppo_jax.backends.base import Workload
from ppo_jax.backends.trial import make_trial
from ppo_jax.config.schema import PPOConfig


@pytest.mark.parametrize("factor", [0.8, np.nan])
def test_the_check_sees_a_mistake_in_any_one_answer(make_policy, factor):
    policy, rng = make_policy(actions="mixed", layer_norm=True), np.random.default_rng(0)
    workload = Workload(PPOConfig(rollout_steps=4, minibatches=2, shuffle_block=2), 4)
    shapes = jax.eval_shape(lambda: self_check.exact_answers_of(policy)(make_trial(policy, workload)))
    expected = jax.tree.map(lambda x: rng.uniform(1, 2, x.shape), shapes)
    leaves, structure = jax.tree.flatten(expected)
    for wrong in (i for i, x in enumerate(leaves) if np.size(x)):
        actual = structure.unflatten([x * factor if i == wrong else x for i, x in enumerate(leaves)])
        gaps = self_check.errors(actual, expected).values()
        assert sum(not gap <= 0.03 for gap in gaps) == (7 if leaves[wrong] is expected.update.totals else 1)

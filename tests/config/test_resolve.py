import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_jax import Config, UsageError
from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.resolve import resolve


@given(
    st.integers(1, 10**11),
    st.none() | st.integers(1, 5000),
    st.sampled_from([1, 6, 16]),
    st.booleans(),
)
def test_sizes_left_unset_fit_together_and_resolving_again_changes_nothing(total, num_envs, length, on_host):
    env_shape = EnvTraits(on_host, 0, 200), {"agent": length}
    config = resolve(Config(total_steps=total, env={"num_envs": num_envs}), *env_shape)
    ppo, envs = config.ppo, config.env.num_envs
    assert num_envs in (None, envs)
    assert envs % ppo.shuffle_block == ppo.rollout_steps % length == 0
    assert envs * ppo.rollout_steps % (length * ppo.shuffle_block * ppo.minibatches) == 0
    assert resolve(config, *env_shape) == config


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("total", [1e5, 1e6, 1e9])
def test_a_short_run_still_gets_many_updates(total, on_host):
    config = resolve(Config(total_steps=total), EnvTraits(on_host, 0, 200), {"agent": 1})
    assert total / (config.env.num_envs * config.ppo.rollout_steps) >= 200


@pytest.mark.parametrize(
    ("on_host", "settings", "confirming", "steps_between"),
    [
        (False, {}, 128, 2 * 192 * 200),
        (True, {}, 40, 10 * 50 * 200),
        (True, {"episodes": 60}, 60, 10 * 120 * 200),
        (True, {"patience": 3}, 40, 10 * 10 * 200),
        (True, {"confirm_episodes": 0}, 0, 10 * 10 * 200),
    ],
)
def test_more_episodes_make_evaluations_rarer_unless_a_rule_waits_for_them(
    on_host, settings, confirming, steps_between
):
    sizes = {"env": {"num_envs": 4}, "ppo": {"rollout_steps": 100}}
    config = resolve(
        Config(total_steps=1e5, eval=settings, **sizes), EnvTraits(on_host, 0, 200), {"agent": 1}
    )
    assert (config.eval.confirm_episodes, config.eval.every_steps) == (confirming, steps_between)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"num_envs": 1024}, "ppo": {"rollout_steps": 64, "minibatches": 7}}, "65,536 .* Try 4 or 8"),
        ({"env": {"num_envs": 12}, "ppo": {"shuffle_block": 5}}, "Try 4 or 6"),
        ({"behaviors": {"agnet": {"ppo": {"gamma": 0.5}}}}, "agnet is not a behavior.*agent"),
        ({"eval": {"enabled": False, "patience": 3}}, "needs evaluations"),
        ({"env": {"num_envs": 10**9}}, "cannot fit in memory"),
    ],
)
def test_sizes_that_do_not_fit(settings, message):
    with pytest.raises(UsageError, match=message):
        resolve(Config(**settings), EnvTraits(False, 0, 200), {"agent": 1})

"""These tests check the defaults that follow the env, against values worked out by hand."""

import pytest

import ppo_jax as pj
from ppo_jax.config.defaults import EnvTraits, with_env_defaults
from ppo_jax.run.directory import RunDirectory
from tests.training import small

PLAIN = (0.0, 0.005, 0.99, 0.95)


def chosen(config):
    return config.network.log_std_init, config.ppo.entropy_coef, config.ppo.gamma, config.ppo.gae_lambda


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (EnvTraits(True, 4, 1000), {}, (-0.693, 0.00125, 0.99, 0.95)),
        (EnvTraits(True, 2, 1000), {}, (-0.347, 0.0025, 0.999, 0.995)),
        (EnvTraits(True, 2, 999), {}, (-0.347, 0.0025, 0.99, 0.95)),
        (EnvTraits(True, 2, None), {}, (-0.347, 0.0025, 0.99, 0.95)),
        (EnvTraits(True, 2, 1000), {"total_steps": 5e5}, (-0.347, 0.0025, 0.99, 0.95)),
        (EnvTraits(True, 2, 1000), {"ppo": {"gamma": 0.9}}, (-0.347, 0.0025, 0.9, 0.95)),
        (EnvTraits(True, 4, 1000), {"network": {"log_std_init": 0}, "ppo": {"entropy_coef": 0.005}}, PLAIN),
        (EnvTraits(True, 0, 1000), {}, PLAIN),
        (EnvTraits(False, 2, 1000), {}, PLAIN),
    ],
)
def test_the_rule_fills_in_only_what_was_left_out(env, settings, expected):
    assert chosen(with_env_defaults(pj.Config(**settings), env)) == expected


def test_a_stored_run_keeps_its_settings_where_the_rule_would_choose_others(tmp_path):
    env = {"id": "gymnasium:Pendulum-v1", "max_episode_steps": 1000, "workers": 0}
    settings = {"env": env, "eval": {"enabled": False}}
    small.train(continued := tmp_path / "continued", settings, stop_at_step=small.BATCH)
    for run in (continued, fresh := tmp_path / "fresh"):
        small.train(run, settings | {"total_steps": 10**6}, stop_at_step=2 * small.BATCH)
    assert RunDirectory.open(continued).checkpoint("latest").config().ppo.gamma == 0.99
    assert RunDirectory.open(fresh).checkpoint("latest").config().ppo.gamma == 0.999

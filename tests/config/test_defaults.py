"""The defaults that follow the env, against values worked out separately."""

import pytest

import ppo_jax as pj
from ppo_jax.config.defaults import FOLLOWING_THE_ENV, EnvTraits, with_env_defaults
from ppo_jax.config.load import dump_config
from ppo_jax.config.resolve import resolve
from ppo_jax.config.values import dotted
from ppo_jax.run.directory import RunDirectory
from tests.training import small

ADAM = {"learning_rate": 1.5e-3, "learning_rate_schedule": "adaptive_linear"}
MUON = ADAM | {"optimizer": "muon", "learning_rate": 2e-3}
FOUR = {"log_std_init": -0.693, "entropy_coef": 0.0025, "std_half_life": 1000}
THREE = {"log_std_init": -0.549, "entropy_coef": 0.00333, "std_half_life": 1000}
TWO = {"log_std_init": -0.347, "entropy_coef": 0.005, "std_half_life": 1000}
LONG = {"gamma": 0.999, "gae_lambda": 0.995}
PIXELS = EnvTraits(True, 0, None, has_images=True)
TABLE = EnvTraits(True, 0, 100, is_tabular=True)


def chosen(env, settings):
    """Returns the settings that the rules have changed, by their last name."""
    config = pj.Config(**settings)
    before, after = (dotted(x.model_dump()) for x in (config, with_env_defaults(config, env)))
    changed = {key: x for key, x in after.items() if x != before[key]}
    assert changed.keys() <= {*FOLLOWING_THE_ENV}  # which the trainer prints
    return {key.rpartition(".")[2]: x for key, x in changed.items()}


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        # The horizon, and the noise.
        (EnvTraits(True, 4, 1000), {}, MUON | FOUR),
        (EnvTraits(True, 3, 1000), {}, MUON | THREE | {"gamma": 0.995}),
        (EnvTraits(True, 3, 10**6), {}, MUON | THREE | {"gamma": 0.995}),
        (EnvTraits(True, 2, 1000), {}, MUON | TWO | LONG),
        (EnvTraits(True, 2, 999), {}, MUON | TWO | {"std_half_life": 999}),
        (EnvTraits(True, 1, None), {}, MUON),
        (EnvTraits(True, 2, 1000), {"total_steps": 5e5}, MUON | TWO),
        (EnvTraits(True, 2, 1000), {"ppo": {"gamma": 0.9}}, MUON | TWO),
        (EnvTraits(True, 2, 1000), {"ppo": {"gae_lambda": 0.9}}, MUON | TWO),
        (EnvTraits(False, 2, 1000), {}, ADAM | TWO | {"stagger": True}),
        (EnvTraits(True, 0, 500), {}, ADAM | {"gamma": 0.997}),
        (EnvTraits(True, 0, 499), {}, ADAM),
        (EnvTraits(True, 0, 500), {"env": {"num_envs": 666}}, ADAM | {"gamma": 0.997}),
        (EnvTraits(True, 0, 500), {"env": {"num_envs": 667}}, ADAM),
        (EnvTraits(True, 2, 1000, num_envs=4096), {}, MUON | TWO),
        (EnvTraits(False, 0, None), {}, ADAM),
        # What the user gave stays, even if it is the plain default or null.
        (
            EnvTraits(False, 4, 1000),
            {
                "network": {"log_std_init": 0},
                "ppo": {"entropy_coef": 0.01, "std_half_life": None, "stagger": False},
            },
            ADAM,
        ),
        # The rate and the optimizer.
        (EnvTraits(True, 1, None), {"ppo": {"learning_rate": 1e-3}}, {}),
        (EnvTraits(True, 1, None), {"ppo": {"learning_rate_schedule": "linear"}}, {}),
        (EnvTraits(True, 1, None), {"behaviors": {"a": {"ppo": {"learning_rate": 1e-4}}}}, {}),
        (EnvTraits(True, 1, None), {"ppo": {"target_kl": 0.01}}, {"optimizer": "muon"}),
        (EnvTraits(True, 1, None), {"ppo": {"optimizer": "adam"}}, ADAM),
        (EnvTraits(True, 1, None), {"ppo": {"optimizer": "muon"}}, ADAM | {"learning_rate": 2e-3}),
        (EnvTraits(True, 0, None), {"ppo": {"optimizer": "muon"}}, ADAM),
        (EnvTraits(True, 1, None), {"ppo": {"optimizer_kwargs": {"b1": 0.8}}}, ADAM),
        (EnvTraits(True, 1, None), {"ppo": {"optimizer": "optax:sgd"}}, {}),
        (EnvTraits(True, 1, None), {"network": {"hidden": [257]}}, ADAM),
        (EnvTraits(True, 1, None), {"network": {"memory": {}}}, {}),
        (EnvTraits(False, 1, 200), {"imitation": {"demos": "a.npz"}}, {"stagger": True}),
        # One discrete state.
        (TABLE, {}, ADAM | {"entropy_coef": 0.05, "gae_lambda": 0.8}),
        (TABLE, {"ppo": {"gamma": 0.9}}, ADAM | {"entropy_coef": 0.05}),
        (TABLE, {"ppo": {"entropy_coef": 0.0}}, ADAM | {"gae_lambda": 0.8}),
        (TABLE, {"network": {"memory": {}}}, {}),
        (TABLE, {"imitation": {"demos": "a.npz"}}, {}),
        (EnvTraits(True, 1, None, is_tabular=True), {}, MUON),
        # The layers.
        (EnvTraits(True, 1, None, vector_size=256), {}, MUON),
        (EnvTraits(True, 1, None, vector_size=257), {}, MUON | {"hidden": [128, 128]}),
        (EnvTraits(True, 1, None, vector_size=1025), {}, ADAM | {"hidden": [128, 128]}),
        (EnvTraits(True, 1, None, vector_size=257), {"network": {"module": "a:B"}}, ADAM),
        (PIXELS, {}, ADAM | {"hidden": [], "shared": True}),
        (PIXELS, {"network": {"shared": False}}, ADAM | {"hidden": []}),
        (PIXELS, {"network": {"hidden": [9]}}, ADAM),
        (PIXELS, {"network": {"critic_hidden": []}}, ADAM),
        (PIXELS, {"behaviors": {"a": {"network": {"encoder": "a:B"}}}}, ADAM),
        (EnvTraits(True, 0, None, has_images=True, vector_size=3), {}, ADAM),
    ],
)
def test_the_rules_fill_in_only_what_was_left_out(env, settings, expected):
    assert chosen(env, settings) == expected


def test_a_resolved_config_gets_no_more_defaults():
    assert not chosen(EnvTraits(True, 2, 1000, vector_size=300), pj.Config().model_dump())


def test_a_stored_run_keeps_its_settings_where_the_rule_would_choose_others(tmp_path, capsys):
    env = {"id": "gymnasium:Pendulum-v1", "max_episode_steps": 1000, "workers": 0}
    settings = {"env": env, "eval": {"enabled": False}}
    small.train(continued := tmp_path / "continued", settings, stop_at_step=small.BATCH)
    for run in (continued, fresh := tmp_path / "fresh"):
        small.train(run, settings | {"total_steps": 10**6}, stop_at_step=2 * small.BATCH)
    assert RunDirectory.open(continued).checkpoint("latest").config().ppo.gamma == 0.99
    stored = RunDirectory.open(fresh).checkpoint("latest").config()
    assert stored.ppo.gamma == 0.999
    assert "gamma: 0.999\n" in dump_config(stored)
    # Each new run says what it chose, and a resumed one has chosen nothing.
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Chosen")] == [
        "Chosen for it: ppo.std_half_life=1000",
        "Chosen for it: ppo.gamma=0.999 ppo.gae_lambda=0.995 ppo.std_half_life=1000",
    ]


@pytest.mark.parametrize(
    ("traits", "settings", "is_on"),
    [
        ({"players": 2}, {}, True),
        ({"players": 2}, {"self_play": {"pool_size": 2}}, True),
        ({"players": 2}, {"self_play": None}, False),
        ({"players": 2, "has_groups": True}, {}, False),
        ({"players": 2, "settings": {"self_play": None}}, {}, False),
        ({"players": 2, "settings": {"self_play": None}}, {"self_play": {}}, True),
        ({"players": 2, "agents": {"a": 1, "b": 1}}, {}, True),
        ({"players": 3}, {}, True),
        ({"players": 3, "agents": {"a": 1, "b": 1}}, {}, False),
        ({"players": 1}, {}, False),
        ({}, {}, False),
    ],
)
def test_players_who_take_turns_get_self_play_and_two_of_them_much_entropy(traits, settings, is_on):
    env = EnvTraits(False, 0, None, **{"agents": {"a": 1}} | traits)
    config = with_env_defaults(pj.Config(**settings), env)
    assert (config.self_play is not None) == is_on
    assert config.ppo.entropy_coef == (0.2 if is_on and env.players == 2 else 0.01)


def test_a_return_to_stop_at_keeps_the_ranking_by_plain_episodes():
    for evaluation, by_pool in (({}, True), ({"stop_at_return": 0.9}, False)):
        config = resolve(pj.Config(self_play={}, eval=evaluation), EnvTraits(False, 0, None), {"a": 1})
        assert config.self_play.best_by_pool is by_pool

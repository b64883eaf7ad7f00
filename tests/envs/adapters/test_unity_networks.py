"""Buffer sensors and goal signals choose a behavior's network, unless a setting or a stored run has."""

import functools

import pytest

import ppo_jax as pj
from ppo_jax.run.record import upgrade
from ppo_jax.training.env_settings import checked_config, make_policies
from tests.envs import opening
from tests.envs.adapters import unity_editor


@functools.cache
def game_info(package="4.0.0"):
    """Seeker has a buffer sensor, and Late_Comer a goal signal."""
    _, settings = unity_editor.editor("--package", package, "--late", 2, "--goal", "Late Comer")
    with opening.for_playing(**settings) as env:
        opening.random_play(env, 1, "Seeker")
        return env.info


def chosen(config, package="4.0.0"):
    policies = make_policies(game_info(package), config)
    return {name: (x.featurize.entities, x.featurize.goal) for name, x in policies.items()}


LIST, GOAL, PLAIN = (("obs.0",), ()), ((), ("obs.0",)), ((), ())


@pytest.mark.parametrize(
    ("settings", "seeker", "late_comer"),
    [
        ({}, LIST, GOAL),
        ({"network": {"entities": []}}, PLAIN, GOAL),
        ({"network": {"goal": []}}, LIST, PLAIN),
        ({"network": {"hidden": []}}, LIST, PLAIN),
        ({"behaviors": {"Seeker": {"network": {"entities": [], "goal": [1]}}}}, ((), ("obs.1",)), GOAL),
        ({"network": {"encoder": "tests.policy.cases:Attention"}}, PLAIN, PLAIN),
    ],
)
def test_each_behaviors_sensors_decide_what_no_setting_does(settings, seeker, late_comer):
    assert chosen(pj.Config(**settings)) == {"Seeker": seeker, "Late_Comer": late_comer}


def test_a_game_with_barracuda_flattens_its_lists_also_after_an_upgrade():
    stored = checked_config(game_info("2.0.1"), pj.Config())
    assert chosen(stored, "2.0.1") == chosen(stored) == {"Seeker": PLAIN, "Late_Comer": GOAL}


def test_a_run_from_before_these_settings_keeps_its_networks():
    settings = pj.Config().model_dump(exclude={"network": {"entities", "goal"}})
    stored = pj.Config(**upgrade({"format": 1, "settings": settings})["settings"])
    assert chosen(stored) == {"Seeker": PLAIN, "Late_Comer": PLAIN}

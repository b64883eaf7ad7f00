"""A host env's metrics, from its `info` to the figures of its episodes."""

import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import episode_rules
from ppo_jax.envs.checker import host
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.host.metrics import MetricRecorder
from ppo_jax.inference.actors import Actor, Players
from ppo_jax.inference.episodes import run_episodes
from tests.envs import opening
from tests.envs.host import metric_envs
from tests.envs.host.metric_envs import Race, Tour

REDUCTIONS = {"level": "mean", "peak": "max", "arrival": "last"}


def settings_of(env, **settings):
    return EnvConfig(**{"id": f"{metric_envs.__file__}:{env.__name__}", "metrics": REDUCTIONS, **settings})


class Idle(Actor):
    def act(self, obs, mask, memory, sample):
        return {"action": np.zeros(len(memory), int)}


def play(opened):
    """Returns the means of the metrics over the episodes of seeds 0 to 3."""
    with opened as env:
        (name,) = env.info.specs
        played = run_episodes(env, Players({name: Idle()}, focus=name), 4, 0)[name]
    summary = EpisodeStats.of(played, env.info.metrics).summary()
    return {key.removeprefix("env/"): x for key, x in summary.items() if key.startswith("env/")}


OPENERS = {
    "single": lambda settings: opening.for_playing(**settings.model_dump()),
    "pool": lambda settings: opening.for_training(**settings.model_dump() | {"workers": 0}),
    "workers": lambda settings: opening.for_training(**settings.model_dump() | {"workers": 2}),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_each_reduction_and_episodes_without_a_value(kind):
    expected = {"cost": 6, "level": 2, "peak": -2, "is_success": 0.5, "arrival": 2}
    assert play(OPENERS[kind](settings_of(Tour))) == expected


@pytest.mark.parametrize("kind", ["single", "pool"])
def test_each_agent_of_pettingzoo_has_its_own_episode(kind):
    env = OPENERS[kind](settings_of(Race, max_episode_steps=3))
    assert play(env) == {"cost": 1.5, "level": 6, "is_success": 0.5}


@pytest.mark.parametrize("kind", ["single", "pool"])
def test_an_episode_that_is_cut_has_its_metrics_so_far(kind, monkeypatch):
    monkeypatch.setattr(episode_rules, "MAX_EPISODE_STEPS", 2)
    assert play(OPENERS[kind](settings_of(Tour))) == {"cost": 4, "level": 1.5, "peak": -2}


def test_values_that_are_no_numbers_are_named_once_and_left_out():
    recorder = MetricRecorder({})
    for speed in ("3", [1, 2], None, 4):
        recorder.add(0, {"is_success": np.nan, "metrics": {"speed": speed}})
    recorder.add(0, {"metrics": 7})
    recorder.end(0)
    (episode,), warnings = recorder.take_report()
    assert episode.values == {"speed": 4}
    causes = ["speed a value that is not one number", "is_success a value that is not finite", "not a dict"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_a_declared_key_that_holds_no_number_is_refused_before_training(tmp_path):
    config = pj.Config(env=settings_of(Tour, metrics=["other"]))
    with pytest.raises(pj.UsageError, match="gave 'text' for the metric other, which is not one number"):
        pj.Trainer(None, config, tmp_path / "run").run()


def test_check_names_an_absent_key():
    with OPENERS["pool"](settings_of(Tour, metrics=["level", "costs"])) as env:
        (finding,) = host.check(env, steps=2, seed=0)
    assert "No episode has given the metric costs so far. Did you mean cost?" in str(finding)

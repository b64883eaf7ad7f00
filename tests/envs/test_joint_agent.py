"""A mistake in a `MultiAgentEnv` is reported by the checker's message, and never passed over."""

import inspect
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from ppo_jax import Behavior, MultiAgentEnv, TimeStep, UsageError
from ppo_jax.check import main
from ppo_jax.envs.checker import quick_check
from ppo_jax.envs.joint_agent import as_single_agent

OBS = np.zeros((3, 1), np.float32)


class Trio(MultiAgentEnv):
    behaviors = {"walker": Behavior(Box(0.0, 1.0, (1,)), Discrete(2), num_agents=3)}

    def reset(self, key, params):
        return 0.0, {"walker": TimeStep(OBS)}

    def step(self, key, state, action, params):
        return state, {"walker": TimeStep(OBS)}


class Branching(Trio):
    def step(self, key, state, action, params):
        return (1.0 if action["walker"][0] else 0.0), {"walker": TimeStep(OBS)}


def trio_with(**methods):
    return type("Broken", (Trio,), methods)()


def stepping(obs=OBS, **fields):
    return trio_with(step=lambda self, key, state, *_: (state, {"walker": TimeStep(obs, **fields)}))


MISTAKES = [
    (trio_with(reset=lambda *_: 1 / 0), "reset failed at"),
    (trio_with(reset=lambda *_: (0.0, TimeStep(OBS))), "reset: return the state, and a dict with a TimeStep"),
    (trio_with(step=lambda *_: (0.0, {"runner": TimeStep(OBS)})), "a TimeStep for each of ['walker']"),
    (trio_with(step=lambda self, key, action, state, params: None), "Define it as step(self, key, state,"),
    (
        trio_with(reset=lambda *_: ({"mode": "idle"}, {"walker": TimeStep(OBS)})),
        "state['mode'] is of type str",
    ),
    (stepping(metrics=None), "step: walker's metrics is None. Make it a dict"),
    (stepping(metrics={"a": 0.0, 1: 0.0}), "keyed by strings"),
    (stepping(OBS[0]), "after an axis for num_agents=3"),
    (stepping(reward=np.zeros(2)), "step: walker's reward has shape (2,)"),
    (stepping(action_mask=np.ones(2, bool)), "only one of reset and step gives walker an action_mask"),
    (Branching(), f"step at {__file__}:{inspect.getsourcelines(Branching.step)[1] + 1} "),
    (Branching(), "uses a traced value in Python control flow"),
]


@pytest.mark.parametrize(("env", "words"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_gets_the_checkers_message(env, words):
    with pytest.raises(UsageError, match=f"^The env {type(env).__name__} has a problem:") as error:
        quick_check(as_single_agent(env), {})
    assert words in str(error.value)


def test_metrics_and_masks_are_found_when_reset_returns_a_numpy_state():
    mask = np.ones((3, 2), bool)

    def reset(self, key, params):
        return np.zeros(3, np.float32), {"walker": TimeStep(OBS, action_mask=mask)}

    def step(self, key, state, action, params):
        state = state.at[0].add(1)  # which a numpy array cannot do
        return state, {"walker": TimeStep(OBS, action_mask=mask, metrics={"b": state, "a": jnp.ones(())})}

    group = as_single_agent(trio_with(reset=reset, step=step)).agent_spec["walker"]
    assert (group.metrics, group.spec.masked, group.size) == (("a", "b"), True, 3)


def test_the_check_command_reports_it_as_a_finding(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main([f"{__file__}:Branching"]) == 1
    finding, summary = capsys.readouterr().out.splitlines()
    assert finding.startswith("error: step at ") and "jnp.where" in finding
    assert summary == "test_joint_agent.py:Branching: 1 error."

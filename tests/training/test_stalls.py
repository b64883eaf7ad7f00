"""The causes that the summary names for a run that has not learned."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import ppo_jax as pj
from ppo_jax.config.values import merged
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import stalls
from tests.training import small

ROWS = 40
NOISE = np.random.default_rng(0).normal(size=ROWS)
FLAT, RISING, SOLVED = NOISE - 100, NOISE + 10 * np.arange(ROWS), np.minimum(50 * np.arange(ROWS), 500)
GIVEN_UP = -30 * 0.6 ** np.arange(ROWS)
PUSH, PICK = Box(-1, 1, (2,)), Discrete(4)
BOTH = Dict(push=PUSH, pick=PICK)


def entropy_of(std):
    return 2 * math.log(std * math.sqrt(2 * math.pi * math.e))


def causes(returns, entropy=1.0, actions=PICK, iterations=100, names=("agent",), agents=1, **settings):
    sizes = {"env": {"num_envs": 64}, "ppo": {"rollout_steps": 64, "minibatches": 8}}
    config = pj.Config(**merged(sizes, settings))
    last = SimpleNamespace(
        config=lambda: config,
        specs=lambda: dict.fromkeys(names, BehaviorSpec(Discrete(1), actions)),
        step=iterations * 64 * 64,
        record=SimpleNamespace(behaviors=names, agents=dict.fromkeys(names, agents), iteration=iterations),
    )
    prefix = f"{names[-1]}/" * (len(names) > 1)
    entropies = np.linspace(1.3, entropy, len(returns))
    rows = [
        {f"{prefix}episode_return": x, f"{prefix}entropy": y} for x, y in zip(returns, entropies, strict=True)
    ]
    return stalls.causes(rows, last)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"returns": [None, 0, 0]}, r"no reward was ever seen\. To reach.*rewards.rnd"),
        ({"returns": [0] * 9, "agents": 2}, "ever seen, or the rewards cancel.*self_play.*rewards.rnd"),
        ({"returns": [0] * 9, "rewards": {"rnd": {}}}, "run with a curriculum or"),
        (
            {"returns": [-200] * 9, "entropy": -20, "actions": PUSH},
            "-200, so no episode did better.*noise_corr",
        ),
        ({"returns": FLAT, "entropy": 0.001}, "did not rise.*collapsed from 1.3 to 0.001.*ppo.entropy_coef"),
        (
            {"returns": FLAT, "entropy": entropy_of(0.004), "actions": PUSH},
            "collapsed to 0.004.*log_std_init",
        ),
        (
            {"returns": GIVEN_UP, "entropy": entropy_of(0.004), "actions": PUSH},
            "at about 0.*collapsed.*is fine if",
        ),
        (
            {"returns": FLAT, "entropy": entropy_of(40), "actions": PUSH},
            "exploded to 40.*a lower ppo.entropy_coef",
        ),
        (
            {"returns": FLAT, "entropy": 1e4, "actions": BOTH, "ppo": {"entropy_coef": 0}},
            "a lower network.log_std",
        ),
        (
            {"returns": RISING, "ppo": {"minibatches": 2}},
            "800 gradient steps in 100 .*minibatch_size=512\\.$",
        ),
        ({"returns": FLAT, "iterations": 20}, "640 gradient steps.*or lower env.num_envs"),
        ({"returns": [None], "iterations": 1, "ppo": {"minibatches": 1}}, "1 iteration\\. .*=512 and lower"),
        ({"returns": [0, 0], "names": ("a", "b")}, "^b: Every logged return is 0"),
    ],
)
def test_a_cause_is_named_with_the_setting_to_change(arguments, message):
    (cause,) = causes(**arguments)
    assert re.search(message, cause)


@pytest.mark.parametrize(
    "arguments",
    [
        {"returns": RISING, "entropy": 0.001},
        {"returns": RISING, "entropy": entropy_of(0.004), "actions": PUSH},
        {"returns": FLAT},  # for no cause that the log shows
        {"returns": FLAT, "entropy": entropy_of(2.5) + math.log(4), "actions": BOTH},
        {"returns": [500] * 9},
        {"returns": SOLVED, "iterations": 20},
        {"returns": [0] * 9, "self_play": {}},
        {"returns": [0] * 9, "behaviors": {"agent": {"frozen": True}}},
    ],
)
def test_nothing_is_said_of_a_run_that_has_learned_or_shows_no_cause(arguments):
    assert causes(**arguments) == []


def test_the_summary_of_a_real_run_has_its_causes_once_the_budget_is_spent(tmp_path, capsys):
    settings = {"env": {"id": "MountainCar-v0", "max_episode_steps": 20}, "eval": {"enabled": False}}
    small.train(tmp_path, settings, stop_at_step=6 * small.BATCH)
    assert "stalled" not in capsys.readouterr().out
    small.train(tmp_path, settings)
    first, second = (x for x in capsys.readouterr().out.splitlines() if x.startswith("  stalled "))
    assert "Every logged return is -20," in first
    assert "96 gradient steps in 24 iterations" in second

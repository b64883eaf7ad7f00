"""Small runs with several agents, as fixtures for the tests of `evaluate` and of the viewer."""

import shutil

import pytest

from tests.conftest import made_once
from tests.training.small import BATCH

KEEP_ALL = {"checkpoint": {"every_steps": 2 * BATCH, "keep_last": 99}, "total_steps": 8 * BATCH}


@pytest.fixture
def chase(shared_folder, tmp_path):
    """Two behaviors, one of them recurrent, and two lessons."""
    settings = KEEP_ALL | {
        "env": {"id": "envs/chase.py:Chase", "max_episode_steps": 40},
        "eval": {"every_steps": 2 * BATCH, "sample": False},
        "curriculum": [
            {
                "name": "<i>long arms</i>",
                "params": {"reach": 0.5},
                "until": {"measure": "progress", "at_least": 0.5},
            },
            {"params": {}},
        ],
        "behaviors": {"runner": {"network": {"memory": {"size": 4}}}},
    }
    return shutil.copytree(made_once(shared_folder / "two", settings=settings), tmp_path / "two")


@pytest.fixture
def connect_four(shared_folder):
    settings = KEEP_ALL | {
        "env": {"id": "envs/connect_four.py:ConnectFour", "max_episode_steps": 12},
        "eval": {"enabled": False, "sample": False},
        "self_play": {"pool_size": 2},
    }
    return made_once(shared_folder / "connect-four", settings=settings)


@pytest.fixture
def tic_tac_toe(shared_folder):
    """PettingZoo's, with memory."""
    settings = {
        "env": {"id": "pettingzoo.classic.tictactoe_v3:env", "max_episode_steps": None, "workers": 0},
        "network": {"memory": {"size": 4}},
        "eval": {"enabled": False, "sample": False},
        "self_play": {"pool_size": 2},
        "checkpoint": {"every_steps": BATCH, "keep_last": 3},
        "total_steps": 3 * BATCH,
    }
    return made_once(shared_folder / "tic-tac-toe", settings=settings)

"""These tests run exported models with the programs in export/, which do not use ppo_jax."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ppo_jax as pj
from export.python import play
from tests import gymnasium_envs

JAVASCRIPT = Path("export/javascript").absolute()
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (JAVASCRIPT / "node_modules").exists()),
    reason="needs node, and `npm install --prefix export/javascript`",
)


def test_python_plays_cartpole_without_our_packages(cartpole_run):
    hide = "import runpy, sys; sys.modules.update(jax=None, ppo_jax=None); del sys.argv[0]"
    script = f"{hide}; runpy.run_path(sys.argv[0], run_name='__main__')"
    words = [sys.executable, "-c", script, play.__file__, cartpole_run / "policy.onnx", "CartPole-v1", "2"]
    assert subprocess.check_output(words, text=True) == "Mean return over 2 episodes: 500\n"


def test_python_keeps_the_memory(recall_run):
    policy, env = play.Policy(recall_run / "policy.onnx"), pj.to_gymnasium("envs/recall.py:Recall")
    assert [play.play(policy, env, seed) for seed in range(12)] == [1] * 12


def test_python_passes_the_mask(taxi_run):
    policy = play.Policy(taxi_run / "policy.onnx")
    # Each step costs 1, and a pickup or drop-off that the mask forbids would cost 10.
    assert all(play.play(policy, gymnasium_envs.taxi(), seed) >= -30 for seed in range(12))
    assert [policy.act(7, gymnasium_envs.taxi().action_space, mask) for mask in np.eye(6)] == list(range(6))


@needs_node
def test_javascript_plays_its_own_cartpole(cartpole_run):
    words = ["node", JAVASCRIPT / "cartpole.js", cartpole_run / "policy.onnx"]
    assert subprocess.check_output(words, text=True) == "Mean return over 10 episodes: 500\n"


def in_javascript(run, steps):
    script = """
import { readFileSync } from "node:fs";
import { Policy } from "./policy.js";
const policy = await Policy.load(readFileSync(process.argv[1]));
for (const inputs of JSON.parse(process.argv[2])) {
  inputs ? console.log((await policy.act(inputs)).action) : policy.reset();
}"""
    words = ["node", "--input-type=module", "-e", script, run / "policy.onnx", json.dumps(steps)]
    return [int(line) for line in subprocess.check_output(words, cwd=JAVASCRIPT).split()]


@needs_node
def test_javascript_keeps_the_memory_and_passes_the_mask(recall_run, taxi_run):
    def walk(colour):
        return [{"obs.lamp": colour if t == 0 else 4, "obs.at_doors": int(t == 7)} for t in range(8)]

    steps = [step for colour in (2, 0, 3, 1) for step in [*walk(colour), None]]
    assert in_javascript(recall_run, steps)[7::8] == [2, 0, 3, 1]
    masked = [{"obs": 7, "action_mask": mask} for mask in np.eye(6, dtype=bool).tolist()]
    assert in_javascript(taxi_run, masked) == list(range(6))

"""A run that takes a moment, and ways to compare two runs."""

import json
import subprocess
import sys

import numpy as np

import ppo_jax as pj
from ppo_jax.config.values import merged
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory
from tests import processes

BATCH = 256
SETTINGS = {
    "total_steps": 24 * BATCH,
    "env": {"id": "CartPole-v1", "num_envs": 8, "max_episode_steps": 150},
    "network": {"hidden": [8]},
    "ppo": {"rollout_steps": 32, "minibatches": 2, "epochs": 2, "learning_rate": 0.01},
    "checkpoint": {"every_steps": 6 * BATCH, "every_seconds": None, "keep_last": 2},
    "eval": {"every_steps": 4 * BATCH, "episodes": 4, "sample": True},
    "export": {"history": 0},
    "logging": {"every_iterations": 1},
}
ENDLESS = {"total_steps": 10**11, "checkpoint": {"every_steps": None}, "eval": {"every_steps": 10**10}}


def config(**settings):
    return pj.Config(**merged(SETTINGS, settings))


def train(run, settings=None, env=None, **options):
    return pj.Trainer(env, config(**settings or {}), run, **options).run()


def command(run, *words, **settings):
    path = run.with_name("small.yaml")
    path.write_text(json.dumps(merged(SETTINGS, settings)))
    return [sys.executable, "-m", "ppo_jax.train", str(path), "--run-dir", str(run), *words]


def launch(words):
    return processes.start(words, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def patched(run, code, *words, **settings):
    """The command, in a process that runs `code` first."""
    script = f"import os, sys, time\n{code}\nimport ppo_jax.train as t\nsys.exit(t.common.as_process(t.main))"
    return launch([sys.executable, "-uc", script, *command(run, *words, **settings)[3:]])


def steps(run):
    return [checkpoint.step for checkpoint in RunDirectory.open(run).checkpoints(verify=True)]


def record(run):
    return json.loads((run / "run.json").read_text())


def rows(run, log="metrics.jsonl"):
    found = [json.loads(line) for line in (run / log).read_text().splitlines()]
    return [{key: x for key, x in row.items() if "second" not in key} for row in found]


def state(run, which="latest"):
    return checkpoints.read(RunDirectory.open(run).checkpoint(which))


def contents(run):
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def assert_same(run, unbroken):
    np.testing.assert_equal(state(run), state(unbroken))
    for log in ("metrics.jsonl", "eval.jsonl"):
        assert rows(run, log) == rows(unbroken, log)
    for model in ("policy.onnx", "exports/agent/best.onnx"):
        assert (run / model).read_bytes() == (unbroken / model).read_bytes()


def assert_tidy(run):
    """Each kept checkpoint has its model, and nothing else is there."""
    models = {path.name for path in (run / "exports/agent").iterdir()} - {
        "best.onnx",
        "latest.onnx",
        "history",
    }
    assert models == {f"step-{step}.onnx" for step in steps(run)}
    assert sorted(int(path.name) for path in (run / "checkpoints").iterdir()) == steps(run)
    assert not list(run.rglob("*.partial*"))

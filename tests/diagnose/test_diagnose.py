"""These tests deploy a model with a planted fault, record its observations, and diagnose them."""

import functools
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import ppo_jax as pj
from ppo_jax.diagnose import dynamics
from ppo_jax.diagnose.__main__ import main
from ppo_jax.diagnose.causes import image_causes
from ppo_jax.diagnose.observations import observation_causes
from ppo_jax.diagnose.training import training_statistics
from ppo_jax.export import statistics
from tests import gymnasium_envs

FIXTURES = Path(__file__).parents[1] / "fixtures"


@functools.cache
def forager(dt=0.1):
    return pj.to_gymnasium("envs/forager.py:Forager", params={"dt": dt})


def cartpole(**changes):
    env = gymnasium.make("CartPole-v1")
    vars(env.unwrapped).update(changes)
    return env


@pytest.fixture
def diagnose(capsys):
    def run(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert status == bool(findings)
        return findings

    return run


@pytest.fixture
def deploy(tmp_path, diagnose):
    def run(source, env, fault=lambda obs: obs, steps=600, sample=False):
        model = source / "policy.onnx" if source.is_dir() else source
        policy, obs, recorded = pj.load_policy(model), env.reset(seed=steps)[0], []
        for _ in range(steps):
            recorded.append(fault(obs))
            obs, _, terminated, truncated, _ = env.step(policy(recorded[-1], sample=sample))
            obs = env.reset()[0] if terminated or truncated else obs
        np.savetxt(tmp_path / "seen.csv", recorded, "%.6g", ",")
        return diagnose(model, "--observations", tmp_path / "seen.csv")

    return run


def causes(findings):
    return [(finding["cause"], *finding["features"]) for finding in findings]


@pytest.mark.parametrize(("steps", "sample"), [(30, False), (600, False), (601, True), (1500, False)])
def test_a_correct_deployment_raises_no_alarm(forager_run, cartpole_run, deploy, steps, sample):
    assert deploy(forager_run, forager(), steps=steps, sample=sample) == []
    assert deploy(cartpole_run, cartpole(), steps=steps, sample=sample) == []


def test_no_relation_rests_on_the_rounding_of_the_stored_sample():
    """Like the forager's berry: a direction and a distance, which are all 0 while it is carried."""
    rng = np.random.default_rng(0)
    carried, angle, distance = rng.random(512) < 0.5, rng.uniform(0, 7, 512), rng.uniform(1, 9, 512)
    seen = ~carried[:, None] * np.stack([np.cos(angle), np.sin(angle), distance], 1)
    exact = np.c_[seen, carried] / np.c_[seen, carried].std(0)
    stored = np.float16(exact - exact.mean(0)) + exact.mean(0)
    relations = dynamics.fit_relations(stored, stored)
    assert relations
    for relation in relations:
        assert np.abs(relation.weights).max() < 100
        assert (relation.residual(dynamics.stack_views(exact, exact)) < 1).all()


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_time_step(forager_run, deploy, factor):
    (finding,) = deploy(forager_run, forager(0.1 * factor))
    assert finding["cause"] == "time_step" and "every 0.1 s" in finding["text"]
    assert float(finding["text"].split("about ")[1].split()[0]) == pytest.approx(factor, rel=0.15)


@pytest.mark.parametrize(("i", "j"), [(0, 1), (0, 3), (1, 4), (2, 5), (6, 7)])
def test_two_features_swapped(deploy, i, j):
    """The model is stored: what a swap shows depends on the policy, and so on the CPU that trained it."""
    order = [{i: j, j: i}.get(k, k) for k in range(8)]
    findings = deploy(FIXTURES / "forager.onnx", forager(), lambda obs: obs[order])
    assert causes(findings) == [("swapped", f"obs[{i}]", f"obs[{j}]")]


def test_a_model_away_from_its_run_is_compared_by_its_ranges(cartpole_run, deploy, tmp_path):
    policy = pj.load_policy(cartpole_run)
    model = Path(shutil.copy(cartpole_run / "policy.onnx", tmp_path))
    assert len(training_statistics(cartpole_run, policy).before) == 512
    assert len(training_statistics(model, policy).before) == 0
    assert deploy(model, cartpole()) == []
    findings = deploy(model, cartpole(), lambda obs: obs * [1, 1, 180 / np.pi, 1])
    assert ("out_of_range", ["obs[2]"]) in [(x["cause"], x["features"]) for x in findings]
    assert {x["cause"] for x in findings} <= {"out_of_range", "env_parameters"}


def test_other_units(cartpole_run, deploy):
    findings = deploy(cartpole_run, cartpole(), lambda obs: obs * [1, 1, 180 / np.pi, 1])
    assert causes(findings) == [("units", "obs[2]")] and "degrees for radians" in findings[0]["text"]


def test_observations_normalized_twice(forager_run, deploy):
    training_stats = json.loads(pj.load_policy(forager_run).metadata["statistics"])
    findings = deploy(
        forager_run,
        forager(),
        lambda x: (x - training_stats["normalizer_mean"]) / training_stats["normalizer_std"],
    )
    assert causes(findings) == [("normalized_twice",)]


def test_a_feature_out_of_range(cartpole_run, deploy):
    assert ("out_of_range", "obs[0]") in causes(
        deploy(cartpole_run, cartpole(), lambda x: x + np.eye(4)[0] * 30)
    )


def test_other_env_parameters(cartpole_run, deploy, diagnose):
    assert causes(deploy(cartpole_run, cartpole(force_mag=20)))[0][0] == "env_parameters"
    (finding,) = diagnose(cartpole_run, "env.params.gravity=5", "--episodes", 2)
    assert "gravity is 5., and was 9.8" in finding["text"] or "gravity is 5, and was 9.8" in finding["text"]
    assert diagnose(cartpole_run, "--env", "gymnasium:CartPole-v1", "--episodes", 2) == []


def test_a_policy_that_only_works_when_sampled(trained, deploy, diagnose):
    words = [
        "env.id=tests/gymnasium_envs.py:Trap",
        "env.max_episode_steps=100",
        "env.workers=0",
        "total_steps=2048",
    ]
    run = trained("trap", *words)
    assert causes(diagnose(run)) == [("needs_sampling",)]
    assert causes(deploy(run, gymnasium_envs.Trap())) == [("needs_sampling",)]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x, None),
        (lambda x: x / 255, "units of training"),
        (lambda x: x[..., ::-1], "BGR"),
        (lambda x: x[:, ::-1], "axis 0: a mirror image"),
    ],
)
def test_images(fault, words):
    random = np.random.default_rng(0)
    sky = np.linspace(0, 1, 16)[:, None, None] * [20, 90, 200]
    train, recorded = ((sky + random.uniform(0, 50, (64, 16, 16, 3))).astype(np.uint8) for _ in range(2))
    training_stats = statistics.describe({"obs": train}, {"obs": train}, np.ones(64, bool), ["obs"], {})[
        "pooled"
    ]["obs"]
    findings = [
        finding.text for finding in image_causes("obs", fault(recorded).astype(float), training_stats)
    ]
    assert findings == [] if words is None else len(findings) == 1 and words in findings[0]


@pytest.mark.parametrize("value", [3.5, 500.0, np.nan])
def test_one_value_that_a_discrete_input_cannot_hold_is_named(taxi_run, value):
    states = np.random.default_rng(0).integers(500, size=200).astype(float)
    states[41] = value
    policy = pj.load_policy(taxi_run)
    findings = observation_causes(policy, {"obs": states}, training_statistics(taxi_run, policy))
    assert any(finding.text.startswith(f"Observation 42 has obs = {value}") for finding in findings)

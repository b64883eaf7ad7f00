"""A model is deployed with a planted fault, and what it was given is recorded."""

import functools
import json

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ppo_jax as pj
from ppo_jax.diagnose.__main__ import main
from ppo_jax.diagnose.causes import image_causes
from ppo_jax.diagnose.readers import read_recording
from ppo_jax.export import statistics
from tests import gymnasium_envs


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
    def run(run, env, fault=lambda obs: obs, steps=600, sample=False):
        policy, obs, seen = pj.load_policy(run), env.reset(seed=steps)[0], []
        for _ in range(steps):
            seen.append(fault(obs))
            obs, _, terminated, truncated, _ = env.step(policy(seen[-1], sample=sample))
            obs = env.reset()[0] if terminated or truncated else obs
        np.savetxt(tmp_path / "seen.csv", seen, "%.6g", ",")
        return diagnose(run / "policy.onnx", "--observations", tmp_path / "seen.csv")

    return run


def causes(findings):
    return [(finding["cause"], *finding["features"]) for finding in findings]


@pytest.mark.parametrize(("steps", "sample"), [(30, False), (600, False), (601, True), (1500, False)])
def test_a_correct_deployment_raises_no_alarm(forager_run, cartpole_run, deploy, steps, sample):
    assert deploy(forager_run, forager(), steps=steps, sample=sample) == []
    assert deploy(cartpole_run, cartpole(), steps=steps, sample=sample) == []


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_time_step(forager_run, deploy, factor):
    (finding,) = deploy(forager_run, forager(0.1 * factor))
    assert finding["cause"] == "time_step" and "every 0.1 s" in finding["text"]
    assert float(finding["text"].split("about ")[1].split()[0]) == pytest.approx(factor, rel=0.15)


@pytest.mark.parametrize(("i", "j"), [(0, 1), (0, 3), (1, 4), (2, 5), (6, 7)])
def test_two_features_swapped(forager_run, deploy, i, j):
    order = [{i: j, j: i}.get(k, k) for k in range(8)]
    found = deploy(forager_run, forager(), lambda obs: obs[order])
    assert causes(found) == [("swapped", f"obs[{i}]", f"obs[{j}]")]


def test_other_units(cartpole_run, deploy):
    found = deploy(cartpole_run, cartpole(), lambda obs: obs * [1, 1, 180 / np.pi, 1])
    assert causes(found) == [("units", "obs[2]")] and "degrees for radians" in found[0]["text"]


def test_observations_normalized_twice(forager_run, deploy):
    known = json.loads(pj.load_policy(forager_run).metadata["statistics"])
    found = deploy(forager_run, forager(), lambda x: (x - known["normalizer_mean"]) / known["normalizer_std"])
    assert causes(found) == [("normalized_twice",)]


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
    train, seen = ((sky + random.uniform(0, 50, (64, 16, 16, 3))).astype(np.uint8) for _ in range(2))
    known = statistics.describe({"obs": train}, {"obs": train}, np.ones(64, bool), ["obs"], {})["pooled"][
        "obs"
    ]
    found = [finding.text for finding in image_causes("obs", fault(seen).astype(float), known)]
    assert found == [] if words is None else len(found) == 1 and words in found[0]


SHAPES = {"obs.arm": (2,), "obs.grip": ()}


def as_csv(table, mark=",", header="", start="", end="\n"):
    lines = (start + mark.join(map(repr, row)) for row in table.tolist())
    return header + end.join(line.replace(".", ",") if mark == ";" else line for line in lines)


FORMS = {
    "plain.csv": as_csv,
    "excel.csv": lambda x: as_csv(x, header="\ufeffarm x,arm y,grip\r\n", end="\r\n") + "\r\n,,\r\n",
    "german.csv": lambda x: as_csv(x, ";", "Größe;Höhe;Griff\n"),
    "steps.tsv": lambda x: as_csv(x, "\t", "Step\ta\tb\tc\n", "7\t"),
    "rows.jsonl": lambda x: "\n".join(map(json.dumps, x.tolist())),
    "named.jsonl": lambda x: "\n".join(
        json.dumps({"t": 1, "obs": {"grip": row[2], "arm": row[:2]}}) for row in x.tolist()
    ),
}


@given(arrays(float, (20, 3), elements=st.floats(-1e9, 1e9)), st.sampled_from([*FORMS, "named.npz"]))
def test_a_recording_reads_the_same_however_it_was_saved(tmp_path_factory, table, name):
    path = tmp_path_factory.mktemp("recording") / name
    if name in FORMS:
        path.write_bytes(FORMS[name](table).encode())
    else:
        np.savez(path, arm=table[:, :2], grip=table[:, 2], reward=table)
    np.testing.assert_equal(read_recording(path, SHAPES), {"obs.arm": table[:, :2], "obs.grip": table[:, 2]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"1,2\n" * 30, "2 numbers in each observation, and the model takes 3"),
        ("a.csv", b"1,2,3\n1,#REF!,3\n", "line 2, column 2: '#REF!'"),
        ("a.csv", b"1,2,3\n1,2\n", "line 2 has 2 cells"),
        ("a.csv", b"1,2,3\n", "has 1 observations"),
        ("a.csv", b"", "has 0 observations"),
        ("a.csv", "1,2,3\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"[1,2,3]\n[1,2", "line 2"),
        ("a.jsonl", b"[1,2,3]\n[1,2]", "one shape"),
        ("a.npz", b"junk", "numpy.savez"),
        ("a.xlsx", b"", "not a .csv"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pj.UsageError, match=message):
        read_recording(tmp_path / name, SHAPES)


def test_a_recording_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", obs=np.array([print], object))
    with pytest.raises(pj.UsageError, match="allow_pickle"):
        read_recording(tmp_path / "a.npz", SHAPES)

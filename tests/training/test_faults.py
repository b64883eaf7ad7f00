"""Each fault is caused, its message names the cause, and what was saved survives."""

import errno
import os
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import ppo_jax as pj
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.lowering.template import Template
from ppo_jax.run import checkpoints, directory
from ppo_jax.utils import files
from tests.training import fake, small
from tests.training.small import BATCH


def largest_file(run, step):
    found = (path for path in (run / "checkpoints" / str(step) / "state").rglob("*") if path.is_file())
    return max(found, key=lambda path: path.stat().st_size)


def flip(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize("damage", [flip, lambda data: data[:-9]], ids=["flipped", "truncated"])
def test_a_damaged_checkpoint_is_set_aside(fake_run, fake_unbroken, damage, capsys):
    path = largest_file(fake_run, 13 * BATCH)
    path.write_bytes(damage(path.read_bytes()))
    fake.train(fake_run)
    said = capsys.readouterr()
    assert "does not match its checksum" in said.err and "from step 3,072" in said.out
    assert (fake_run / "damaged" / str(13 * BATCH) / "checkpoint.json").exists()
    small.assert_same(fake_run, fake_unbroken)


def test_a_run_with_no_sound_checkpoint_is_not_started_over(fake_run):
    for step in small.steps(fake_run):
        largest_file(fake_run, step).unlink()
    before = small.contents(fake_run)
    with pytest.raises(pj.UsageError, match="no checkpoint to continue from"):
        fake.train(fake_run)
    assert small.contents(fake_run) == before


# Each kills the process in the middle of one job, after the job has begun to change the disk.
KILLS = {
    "save": "from ppo_jax.run import index; index.write_checksums = kill",
    "prune": """
from ppo_jax.utils import files
def remove(path):
    (path.rename(files.draft_of(path)) / "SHA256SUMS").unlink()
    kill()
files.remove = remove""",
    "export": "from ppo_jax.export import exporter; exporter.append_metadata = kill",
}


@pytest.mark.parametrize("job", KILLS)
def test_kill_9_in_the_middle_of_a_job(run, unbroken, job):
    process = small.patched(run, f"def kill(*_): os.kill(os.getpid(), 9)\n{KILLS[job]}")
    assert process.wait() == -9
    assert list(run.rglob("*.partial*"))
    small.train(run)
    small.assert_same(run, unbroken)
    small.assert_tidy(run)


def test_a_disk_that_takes_no_more(run, unbroken):
    """The kernel itself refuses the writes, through a limit on the size of files."""
    saved = small.steps(run)
    fill = """
import resource
from ppo_jax.training.loop import DispatchQueue as q
start = q.make_up_evaluation
q.make_up_evaluation = lambda *x: (resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)), start(*x))"""
    process = small.patched(run, fill)
    said = process.communicate()[0]
    assert process.returncode == 1 and "Traceback" not in said
    assert "too large" in said and "step 3,328 is intact" in said
    assert small.steps(run) == saved
    small.train(run)
    small.assert_same(run, unbroken)


@pytest.mark.parametrize(
    ("owner", "job", "code", "message"),
    [
        (checkpoints.ocp, "save_checkpointables", errno.ENOSPC, "checkpoint writer failed.*No space left"),
        (Template, "write", errno.ENOSPC, "ONNX exporter failed.*No space left"),
        (files, "write_text", errno.EROFS, "Writing the run failed.*Read-only file system"),
    ],
)
def test_a_failure_to_write_reaches_the_user(fake_run, fake_unbroken, monkeypatch, owner, job, code, message):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(pj.TrainingError, match=message):
        patch.setattr(owner, job, fail)
        fake.train(fake_run)
    assert small.steps(fake_run)[-1] >= 13 * BATCH
    fake.train(fake_run)
    small.assert_same(fake_run, fake_unbroken)
    small.assert_tidy(fake_run)


def test_a_write_that_fails_inside_orbax_is_one_error_and_no_traceback(tmp_path):
    script = """
import gc, pathlib, resource, signal, numpy
from ppo_jax.run import checkpoints
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for size in (200, 1000, 5000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
    try:
        checkpoints.write(pathlib.Path(str(size)), None, {f"a{i}": numpy.random.rand(300) for i in range(40)})
    except OSError as error:
        print(error.strerror)
    gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("File too large\n" * 3, "")


def test_a_second_trainer_is_refused(fake_run):
    with directory.locked(fake_run), pytest.raises(pj.UsageError, match="Another trainer is running"):
        fake.train(fake_run)


def test_a_directory_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(pj.UsageError, match=r"not empty \(it holds thesis.tex\)"):
        small.train(tmp_path)
    assert small.contents(tmp_path) == {"thesis.tex": b"mine"}


@pytest.mark.parametrize("name", ["a**b", "a\\b"])
def test_a_name_that_orbax_cannot_use_is_refused_before_training(tmp_path, name):
    with pytest.raises(pj.UsageError, match="Rename"):
        small.train(tmp_path / name)


@pytest.mark.parametrize(("owner", "job"), [(checkpoints, "write"), (OnnxExporter, "publish")])
def test_a_blocked_thread_does_not_hold_up_training(tmp_path, fake_unbroken, monkeypatch, owner, job):
    trained, real, waits = threading.Event(), getattr(owner, job), []

    def blocked(*args):
        waits.append(trained.wait(60))
        return real(*args)

    class Release(pj.Callback):
        def on_metrics(self, row):
            if row["iteration"] == 24:
                trained.set()

    monkeypatch.setattr(owner, job, blocked)
    fake.train(tmp_path, {"checkpoint": {"every_steps": BATCH}}, callbacks=[Release()])
    assert waits and all(waits)
    assert owner is not checkpoints or small.record(tmp_path)["last_start"]["checkpoints_put_off"] > 0
    small.assert_same(tmp_path, fake_unbroken)
    small.assert_tidy(tmp_path)


def test_a_wrong_model_is_never_published(run, unbroken, monkeypatch):
    real, good = Template.write, (run / "policy.onnx").read_bytes()

    def without_the_normalizer(self, file, weights):
        moments = {name: m._replace(mean=0 * m.mean) for name, m in weights.obs_moments.items()}
        real(self, file, weights._replace(obs_moments=moments))

    with monkeypatch.context() as patch, pytest.raises(pj.TrainingError, match=r"not published: its .* off"):
        patch.setattr(Template, "write", without_the_normalizer)
        small.train(run)
    assert all(pj.load_policy(model).step <= 13 * BATCH for model in run.rglob("*.onnx"))
    assert (run / "policy.onnx").read_bytes() == good
    small.train(run)
    small.assert_same(run, unbroken)


class Overflows(pj.Env):
    observation_space, action_space = Discrete(200), Discrete(2)

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(obs=jnp.int32(0))

    def step(self, key, t, action, params):
        return t + 1, pj.TimeStep(obs=jnp.minimum(t + 1, 200))


def test_a_discrete_observation_outside_its_space_stops_a_jax_env(tmp_path):
    with pytest.raises(pj.TrainingError, match=r"gave obs = 200, outside its space.*1,792"):
        small.train(tmp_path, {"env": {"max_episode_steps": None}, "eval": {"enabled": False}}, Overflows())
    assert small.steps(tmp_path) == [6 * BATCH] and "outside" not in str(small.rows(tmp_path))


class Wide(Overflows):
    """Shows its steps times `by` for a uint8, in int32."""

    observation_space, default_params = Box(0, 255, (1,), np.uint8), {"by": 1, "first": 0}

    def reset(self, key, params):
        return jnp.int32(0), pj.TimeStep(obs=params["first"][None])

    def step(self, key, t, action, params):
        return t + 1, pj.TimeStep(obs=params["by"] * (t + 1)[None])


class WideAgents(pj.MultiAgentEnv):
    behaviors = {"pair": pj.Behavior(Wide.observation_space, Discrete(2), 2)}

    def reset(self, key, params):
        return jnp.int32(0), {"pair": pj.TimeStep(obs=jnp.zeros((2, 1), jnp.uint8))}

    def step(self, key, t, action, params):
        return t, {"pair": pj.TimeStep(obs=jnp.array([[255], [-3]]))}


def test_wider_integers_train_in_silence_until_one_does_not_fit_its_uint8(tmp_path, capsys):
    settings = {"total_steps": 10 * BATCH, "env": {"max_episode_steps": 256}, "eval": {"enabled": False}}
    settings["ppo"] = {"stagger": False}
    with pytest.raises(pj.TrainingError, match=r"gave obs = 256, outside its space.*2,048.*Correct"):
        small.train(tmp_path, settings, Wide())  # which only the last observation of a time limit shows
    assert small.steps(tmp_path) == [6 * BATCH] and "arning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Wide", {"by": 100}, "obs = 300"),
        ("Wide", {"first": -1}, "obs = -1"),
        ("WideAgents", {}, "pair's obs = -3"),
    ],
)
def test_a_value_that_its_uint8_cannot_hold_stops_play(name, params, message):
    env = open_env(pj.Config(env={"id": f"{__file__}:{name}", "params": params}).env, ForPlaying())
    with pytest.raises(pj.TrainingError, match=f"gave {message}, outside its space.*Clip"):
        env.reset(0)
        for _ in range(3):
            env.step()

import gc
import importlib
import os
import shutil

import filelock
import jax
import numpy as np
import pytest
from hypothesis import settings

import ppo_jax.train
from bench import unity_game
from ppo_jax.run import checkpoints
from tests import processes
from tests.training import fake, small

IS_JAX_0_10 = jax.__version__.startswith("0.10.")

# The tests compile hundreds of small programs and hardly run them. Unoptimized, that takes half the time.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
QUICK += " --xla_cpu_use_fusion_emitters=false" * IS_JAX_0_10
os.environ.setdefault("XLA_FLAGS", QUICK)

# jax notes the Python stack of each operation, which under pytest takes a tenth of the time.
jax.config.update("jax_traceback_in_locations_limit", 0)
if IS_JAX_0_10:
    importlib.import_module("jaxlib._jax").set_tracebacks_enabled(False)

# Tracing makes millions of objects that live on in jax's caches, and each full collection walks them all.
gc.set_threshold(100_000, 20, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for every pytest-xdist worker."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(shared_folder):
    """Starts cold, and leaves the user's alone."""
    os.environ["XDG_CACHE_HOME"] = str(shared_folder / "cache")


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could show whether a file was synced. Processes that a test starts still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def quick_checkpoints(monkeypatch):
    """Stores a checkpoint's arrays without orbax, which takes most of the time of a fake run.

    Shared runs are fixtures of the session, so they are made before this applies.
    """

    def save(folder, arrays):
        (folder / "state").mkdir(parents=True)
        np.savez(folder / "state/arrays.npz", **arrays)

    def load(folder, *arguments, with_orbax=checkpoints.ocp.load_checkpointables):
        file = folder / "state/arrays.npz"
        return {"state": dict(np.load(file))} if file.exists() else with_orbax(folder, *arguments)

    monkeypatch.setattr(checkpoints, "_save", save)
    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", load)


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    """Commands that play a model confine their process to the CPU, and here that process runs other tests."""
    monkeypatch.setattr("ppo_jax.utils.devices.use_cpu", lambda: None)


@pytest.fixture(autouse=True)
def trusted_kernels(request, monkeypatch):
    """Skips the native kernels' start-up check, a second for each new network, outside `tests/backends/`.

    Shared runs, and processes that a test starts, still make it.
    """

    class AllPassed(set):
        def __contains__(self, case):
            return True

    if not request.node.nodeid.startswith("tests/backends/"):
        monkeypatch.setattr("ppo_jax.backends.native.setup._passed", AllPassed())


@pytest.fixture(autouse=True)
def no_process_is_left():
    """A test that fails halfway may have started a trainer that would never finish."""
    yield
    processes.end_all()


@pytest.fixture(scope="session")
def trained(shared_folder):
    """Makes a run once for all tests. They copy it before they change it."""

    def train(name, *words):
        run = shared_folder / name
        with filelock.FileLock(shared_folder / f"{name}.lock"):
            if not (run / "policy.onnx").exists():
                assert ppo_jax.train.main([*words, "--run-dir", str(run)]) == 0
        return run

    return train


@pytest.fixture(scope="session")
def cartpole_run(trained):
    return trained("cartpole", "checkpoint.every_steps=2e5")


@pytest.fixture(scope="session")
def forager_run(trained):
    return trained("forager", "envs/forager.yaml", "total_steps=1e6")


@pytest.fixture(scope="session")
def recall_run(trained):
    return trained("recall", "envs/recall.yaml")


@pytest.fixture(scope="session")
def taxi_run(trained):
    """Briefly trained, on the host, with masks."""
    return trained("taxi", "env.id=tests/gymnasium_envs.py:taxi", "total_steps=4096", "env.workers=0")


@pytest.fixture
def cartpole_copy(cartpole_run, tmp_path):
    return shutil.copytree(cartpole_run, tmp_path / "cartpole")


def made_once(folder, trainer=small, **options):
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            trainer.train(folder, **options)
    return folder


@pytest.fixture(scope="session")
def unbroken(shared_folder):
    return made_once(shared_folder / "unbroken")


@pytest.fixture(scope="session")
def halfway(shared_folder):
    return made_once(shared_folder / "halfway", stop_at_step=13 * small.BATCH)


@pytest.fixture
def run(halfway, tmp_path):
    """Stopped at iteration 13 of 24, and then moved."""
    return shutil.copytree(halfway, tmp_path / "d\u00e9j\u00e0 vu [1]")


def vector_run(folder, env_id):
    env = {"id": env_id, "num_envs": 4, "max_episode_steps": None}
    return made_once(folder, settings={"env": env, "total_steps": 2048, "export": {"history": 6}})


@pytest.fixture(scope="session")
def walk_run(shared_folder):
    return vector_run(shared_folder / "walks", "tests/inference/walks.py:walks")


@pytest.fixture(scope="session")
def fake_unbroken(shared_folder):
    return made_once(shared_folder / "fake-unbroken", fake)


@pytest.fixture(scope="session")
def fake_halfway(shared_folder):
    return made_once(shared_folder / "fake-halfway", fake, stop_at_step=13 * small.BATCH)


@pytest.fixture
def fake_run(fake_halfway, tmp_path):
    """Like `run`, from the fake program."""
    return shutil.copytree(fake_halfway, tmp_path / "d\u00e9j\u00e0 vu [1]")


@pytest.fixture(scope="session")
def unity_run(trained, shared_folder):
    """Trained in the stand-in game, which here depends on its time scale."""
    with filelock.FileLock(shared_folder / "build.lock"):
        build = shared_folder / "Seek.x86_64"
        build = build if build.exists() else unity_game.write_build(shared_folder)
    words = [
        "total_steps=16384",
        "ppo.learning_rate=0.01",
        "env.kwargs.arguments=[--frame-dependent, --agents, 24]",
    ]
    return trained("unity", f"env.id=unity:{build}", *words, "ppo.rollout_steps=512", "network.hidden=[16]")

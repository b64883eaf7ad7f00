import os
import shutil
import subprocess
import sys

import filelock
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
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


@pytest.fixture(scope="session")
def cartpole_run(shared_folder):
    """The default command's run, finished. Tests copy it before they change it."""
    run = shared_folder / "cartpole"
    with filelock.FileLock(shared_folder / "cartpole.lock"):
        if not (run / "policy.onnx").exists():
            command = [sys.executable, "-m", "ppo_jax.train", "checkpoint.every_steps=2e5", "--run-dir", run]
            subprocess.run(command, check=True, capture_output=True)
    return run


@pytest.fixture
def cartpole_copy(cartpole_run, tmp_path):
    return shutil.copytree(cartpole_run, tmp_path / "cartpole")

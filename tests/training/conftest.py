import shutil

import filelock
import pytest

from tests.training import small


def made_once(folder, **options):
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            small.train(folder, **options)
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

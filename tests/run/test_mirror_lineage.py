"""Two directories of one run meet in a mirror. The one that is behind follows, unless they have diverged."""

import shutil
import time

import pytest

import ppo_jax as pj
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.mirror import upload
from ppo_jax.run.mirror.store import Store
from tests.run.test_mirror import follow
from tests.training import fake, small
from tests.training.small import BATCH

FASTER = {"ppo": {"learning_rate": 0.3}}


class OwnResults(pj.Callback):
    """Makes a start's results its own, as a GPU's rounding or a game's timing does."""

    def __init__(self, mark):
        self._mark = mark

    def add_metrics(self, row):
        return {"mark": self._mark}


def go_on(run, mirror, last, settings=None, mark=0):
    """Trains to an iteration, with the run's own settings but for those given."""
    config = pj.Config(checkpoint={"mirror": mirror and str(mirror)}, **settings or {})
    options = {"allow_changes": bool(settings), "stop_at_step": last * BATCH, "callbacks": [OwnResults(mark)]}
    return fake.Trainer(None, config, run, **options).run()


def cut_off(run, mirror):
    """Leaves a run as a machine does that vanishes before its upload."""
    opened = RunDirectory.open(run)
    settings = opened.record.settings
    settings["checkpoint"]["mirror"] = str(mirror)
    opened.save(status="running", mirror_complete=False, settings=settings)


def assert_refused(message, run, mirror, *arguments):
    before = small.contents(run), small.contents(mirror)
    with pytest.raises(pj.UsageError, match=message):
        go_on(run, mirror, 24, *arguments)
    assert (small.contents(run), small.contents(mirror)) == before


def newest(mirror):
    return Store(str(mirror)).manifest().newest_step // BATCH


@pytest.fixture
def mirror(tmp_path, monkeypatch, quick_checkpoints):
    monkeypatch.setattr(upload, "LOG_PART_BYTES", 4000)  # so that some rows lie across two parts
    return tmp_path / "mirror"


@pytest.fixture
def other(fake_run, tmp_path):
    """The run at iteration 13, on another machine."""
    return shutil.copytree(fake_run, tmp_path / "other")


def test_a_copy_with_other_settings_does_not_get_the_originals_mirror(fake_run, mirror, tmp_path):
    go_on(fake_run, mirror, 13)
    copy = shutil.copytree(fake_run, tmp_path / "copy")
    assert_refused("is a copy of", copy, mirror, {"total_steps": 30 * BATCH})
    go_on(copy, mirror, 13)
    assert_refused("is a copy of", copy, mirror, FASTER)
    go_on(copy, tmp_path / "own", 14, FASTER)
    assert_refused("is a copy of", copy, mirror)
    go_on(fake_run.rename(tmp_path / "moved"), mirror, 15, FASTER)
    assert (newest(mirror), newest(tmp_path / "own")) == (15, 14)


def test_changes_from_another_machine_are_followed_only_by_a_command_that_makes_them(fake_run, other, mirror):
    go_on(other, mirror, 15, FASTER)
    message = r"does not make:\s+in the mirror, from step 3,328: ppo.learning_rate: 0.01 -> 0.3"
    assert_refused(message, fake_run, mirror)
    assert_refused(message, fake_run, mirror, {"ppo": {"learning_rate": 0.1}})
    go_on(fake_run, mirror, 16, FASTER | {"total_steps": 30 * BATCH})
    assert [restart["step"] // BATCH for restart in small.record(fake_run)["restarts"]] == [13, 15]


@pytest.mark.parametrize(("settings", "mark"), [(FASTER, 0), (None, 1)], ids=["settings", "results"])
def test_of_two_that_have_diverged_neither_replaces_the_other(fake_run, other, mirror, settings, mark):
    go_on(other, mirror, 15)
    for last in (14, 15, 16):  # behind the mirror, level with it, and ahead
        go_on(fake_run, None, last, settings, mark)
        assert_refused("have diverged", fake_run, mirror)
    if settings:
        cut_off(fake_run, mirror)
        assert_refused("have diverged", fake_run, mirror)

    before = small.contents(mirror)
    late = follow(fake_run, str(mirror))  # a trainer that reaches the mirror only after it has started
    assert late.close(time.monotonic() + 60) and small.contents(mirror) == before
    with pytest.raises(pj.TrainingError, match="has gone another way"):
        late.check()


def test_two_that_have_computed_the_same_have_not_diverged(fake_run, other, mirror):
    go_on(other, mirror, 15)
    go_on(fake_run, None, 16)
    log = fake_run / "metrics.jsonl"
    log.write_text(
        log.read_text().replace('_second": ', '_second": 1').replace('_seconds": ', '_seconds": 1')
    )
    go_on(fake_run, mirror, 16)
    assert newest(mirror) == 16


@pytest.mark.parametrize("reached", [14, 16])
def test_a_preempted_machine_comes_back_and_keeps_what_it_had_not_uploaded(fake_run, other, mirror, reached):
    go_on(fake_run, None, reached, mark=1)
    cut_off(fake_run, mirror)
    model, steps = (fake_run / "policy.onnx").read_bytes(), small.steps(fake_run)
    go_on(other, mirror, 15, mark=2)
    go_on(fake_run, mirror, 17, mark=3)
    assert [row["callback/mark"] for row in small.rows(fake_run)[13:]] == [2, 2, 3, 3]
    small.assert_tidy(fake_run)
    (aside,) = (fake_run / "superseded").iterdir()
    assert (aside / "policy.onnx").read_bytes() == model and small.steps(aside) == steps
    assert pj.load_policy(aside).step == reached * BATCH and small.rows(aside)[-1]["callback/mark"] == 1

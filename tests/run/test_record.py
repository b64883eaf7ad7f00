"""Records of any age are read whole, and damaged ones are refused by file and key."""

import json
import zipfile

import pytest

import ppo_jax as pj
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.mirror.store import Store
from ppo_jax.run.record import RunRecord, upgrade
from tests.training import fake, small


def test_the_first_releases_record_gains_the_later_keys_and_loses_none():
    with zipfile.ZipFile("tests/fixtures/format-1.zip") as archive:
        text = archive.read("format-1/run.json")
    stored, record = json.loads(text), RunRecord.read(text, "run.json")
    assert (record.backends, record.agents, record.start_id) == ({"agent": "xla"}, {"agent": 1}, None)
    assert record.config().env.randomize is False and record.objective.metric == "episode_return"
    assert record.to_json() == upgrade(stored) == upgrade(upgrade(stored))
    assert all(
        record.to_json()[key] == value for key, value in stored.items() if key not in ("settings", "format")
    )


@pytest.mark.parametrize(("shared", "own"), [("muon", "adam"), ("adam", "muon"), ("muon", "muon")])
def test_each_behavior_of_format_1_keeps_the_muon_whose_state_it_stored(shared, own):
    with zipfile.ZipFile("tests/fixtures/format-1.zip") as archive:
        stored = json.loads(archive.read("format-1/run.json"))
    stored["settings"]["ppo"]["optimizer"] = shared
    stored["settings"]["behaviors"] = {"own": {"ppo": {"optimizer": own}}}
    config = RunRecord.read(json.dumps(stored), "run.json").config()
    for name, optimizer in (("agent", shared), ("own", own)):
        expected = {"consistent_rms": 0.2} if optimizer == "muon" else {}
        assert config.for_behavior(name)[1].optimizer_kwargs == expected


def test_a_key_of_a_later_release_is_kept(fake_run):
    (fake_run / "run.json").write_text(json.dumps(small.record(fake_run) | {"later": [1]}))
    fake.train(fake_run)
    assert small.record(fake_run)["later"] == [1]
    assert "evaluation_due" not in (RunDirectory.open(fake_run).checkpoint().path / index.RECORD).read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x.pop("status"), "the key status is missing"),
        (lambda x: x.update(status="done"), "status is 'done'"),
        (lambda x: x.update(behaviors=3), "behaviors is 3"),
        (lambda x: x.update(settings=None), "settings is None"),
        (lambda x: x.update(format="one"), "format is 'one'"),
        (lambda x: x.update(restarts=[{"step": "x"}]), "restarts.0.step is 'x'"),
        (lambda x: x["env"].pop("env_id"), "in env, the key env_id is missing"),
        (lambda x: x["settings"]["ppo"].update(gamma=7), "in settings, .*ppo.gamma"),
    ],
)
def test_an_edited_run_json_is_refused_untouched(fake_run, edit, message):
    edit(record := small.record(fake_run))
    (fake_run / "run.json").write_text(json.dumps(record))
    before = small.contents(fake_run)
    with pytest.raises(pj.UsageError, match=f"(?s)run.json is damaged.*{message}.*--resume-from"):
        fake.train(fake_run)
    assert small.contents(fake_run) == before


def test_a_checkpoint_and_a_manifest_are_checked_too(fake_run, tmp_path):
    fake.train(fake_run, {"checkpoint": {"mirror": str(tmp_path / "mirror")}}, stop_at_step=1)
    manifest = json.loads((path := tmp_path / "mirror/mirror.json").read_text())
    del manifest["run"]["start_id"]  # as in an old run
    path.write_text(json.dumps(manifest))
    assert Store(str(path.parent)).manifest().run.start_id is None
    del manifest["run"]["origin"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(pj.UsageError, match=r"mirror.json is damaged.*the key run.origin is missing"):
        pj.load_policy(path.parent)

    folder = RunDirectory.open(fake_run).checkpoint().path
    record = json.loads((folder / index.RECORD).read_text())
    (folder / index.RECORD).write_text(json.dumps(record | {"iteration": None}))
    (folder / index.CHECKSUMS).unlink()
    index.write_checksums(folder)
    with pytest.raises(pj.UsageError, match=r"checkpoint.json is damaged.*iteration is None"):
        fake.train(fake_run)

"""Nothing that is made to be given away holds text from the user's arguments, or a real observation."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import ppo_jax as pj
from ppo_jax.__main__ import main
from ppo_jax.envs.sharing import WITHHELD, shared_metadata, shared_settings
from tests.training import small

SIM = """import os, gymnasium

class Logged(gymnasium.Wrapper):
    def __init__(self, env, token):
        super().__init__(env)
        assert token == "MADE-UP-HIDDEN-2"

    def reset(self, seed=None, options=None):
        assert options == {"user": "MADE-UP-HIDDEN-2"}
        return self.env.reset(seed=seed)

    def step(self, action):
        if os.path.exists("offline"):
            raise ConnectionError("No answer from db://MADE-UP-HIDDEN-2@host")
        return self.env.step(action)

def make(key, db, level):
    assert (key, db) == ("MADE-UP-WRITTEN-1", "db://MADE-UP-HIDDEN-2@host")
    return gymnasium.make("CartPole-v1")
"""


def holding(text, folder="."):
    return {str(x) for x in Path(folder).rglob("*") if x.is_file() and text.encode() in x.read_bytes()}


def metadata(model):
    return {entry.key: entry.value for entry in onnx.load(model).metadata_props}


def test_written_text_stays_in_the_run_and_a_variable_is_stored_nowhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIM_TOKEN", "MADE-UP-HIDDEN-2")
    monkeypatch.setenv("BACKUP", "copy")
    Path("sim.py").write_text(SIM)
    env = {
        "id": "sim.py:make",
        "kwargs": {"key": "MADE-UP-WRITTEN-1", "db": "db://${SIM_TOKEN}@host", "level": 3},
        "params": {"user": "${SIM_TOKEN}"},
        "wrappers": [{"sim.py:Logged": {"token": "${SIM_TOKEN}"}}],
        "workers": 1,
    }
    settings = {
        "env": env,
        "total_steps": 2 * small.BATCH,
        "eval": {"enabled": False},
        "checkpoint": {"mirror": "${BACKUP}/a"},
    }

    class Unplug(pj.Callback):
        def on_metrics(self, row):
            Path("offline").touch()

    with pytest.raises(pj.TrainingError, match="No answer"):
        small.train("run", settings | {"total_steps": 99 * small.BATCH}, callbacks=[Unplug()])
    assert "MADE-UP-HIDDEN" not in capsys.readouterr().err
    assert "db://${SIM_TOKEN}@host" in small.record(Path("run"))["error"]
    assert holding("MADE-UP-HIDDEN") - holding("", "__pycache__") == {"sim.py"}
    assert "run/config.yaml" in holding("${BACKUP}/a") and Path("copy/a/mirror.json").exists()
    assert {Path(name).suffix for name in holding("MADE-UP-WRITTEN", "run")} == {".json", ".yaml"}
    assert holding("env.kwargs.level", "run/tensorboard")
    model = shutil.copy("run/exports/agent/latest.onnx", "model.onnx")
    assert json.loads(metadata(model)["env_kwargs"]) == {"key": WITHHELD, "db": WITHHELD, "level": 3}
    assert "steps" not in json.loads(metadata(model)["statistics"])

    assert main(["evaluate", "run", "--episodes", "1"]) == 1
    assert "No answer from db://${SIM_TOKEN}@host" in capsys.readouterr().err
    Path("offline").unlink()
    assert main(["evaluate", "run", "--episodes", "1"]) == 0
    monkeypatch.delenv("SIM_TOKEN")
    monkeypatch.delenv("BACKUP")
    assert main(["status", "run"]) == 0 and main(["evaluate", "run", "--episodes", "1"]) == 2
    assert "env.kwargs.db needs the environment variable SIM_TOKEN" in capsys.readouterr().err


def test_a_new_export_of_an_old_run_is_clean_and_its_text_stays_text(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format-1-secrets.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    old = metadata("run/policy.onnx")
    assert "KEY-1" in old["env_kwargs"] and "KEY-2" in old["env_stack"] and '"steps"' in old["statistics"]
    assert main(["export", "run", "-o", "out/full.onnx"]) == 0
    assert main(["export", "run", "--profile", "godot", "-o", "out/godot.onnx"]) == 0
    assert not holding("MADE-UP", "out") | holding('"steps"', "out")
    assert main(["evaluate", "run", "--episodes", "1"]) == 0  # its env insists on the text ${player}


@pytest.mark.parametrize(
    ("env_id", "argument", "is_shared"),
    [
        ("sim.py:make", [1, 2.5, None, True, "inf"], True),
        ("sim.py:make", "easy", False),
        ("sim.py:make", [[1, "a"]], False),
        ("sim.py:make", {"me@example.org": 1}, False),
        (None, "easy", False),
        ("gymnasium:missing_module:FrozenLake-v1", "8x8", False),
        ("FrozenLake-v1", "8x8", True),
        ("gymnasium-vector:FrozenLake-v1", ["SF", "FG"], True),
        ("playground:CartpoleBalance", {"impl": "jax"}, True),
        ("gymnasium:Hopper-v5", "/home/me/robot.xml", False),
        ("FrozenLake-v1", "${MAP}", False),
    ],
)
def test_only_numbers_and_the_words_of_a_librarys_env_are_shared(env_id, argument, is_shared):
    expected = {"x": argument if is_shared else WITHHELD}
    assert (
        shared_settings(pj.Config(env={"id": env_id, "kwargs": {"x": argument}}))["env"]["kwargs"] == expected
    )
    assert shared_metadata(env_id, {"env_kwargs": {"x": argument}}) == {"env_kwargs": expected}


def test_every_kind_of_argument_is_withheld_and_no_other_setting():
    def config(text):
        given = {"token": text, "size": 2}
        network = {"encoder": "a:B", "encoder_kwargs": given, "module_kwargs": given}
        wrappers = [{"gymnasium.wrappers:RecordVideo": given}, {"mine:Wrapper": given}]
        stock = {"gymnasium.wrappers:FrameStackObservation": {"padding_type": "zero"}}
        return pj.Config(
            env={"id": "Taxi-v4", "params": given, "wrappers": [*wrappers, stock]},
            network=network,
            ppo={"optimizer_kwargs": given},
            losses={"a:Loss": given},
            rewards={"a:Reward": given, "gail": {"demos": "a.npz"}},
            behaviors={"hunter": {"network": network}},
            curriculum=[{"params": given | {"gravity": {"uniform": [1, 2]}}}],
            eval={"params": given},
        )

    assert shared_settings(config("word")) == config(WITHHELD).model_dump()
    kwargs = {"arguments": ["password"], "pixel_order": "planar"}
    assert shared_metadata("unity:Game", {"env_kwargs": kwargs})["env_kwargs"] == kwargs | {
        "arguments": WITHHELD
    }


def test_the_stack_of_wrappers_is_shared_as_far_as_gymnasium_printed_it():
    plain = "<TimeLimit<OrderEnforcing<CartPoleEnv<CartPole-v1>>>>"
    assert shared_metadata(None, {"env_stack": plain})["env_stack"] == plain
    assert (
        shared_metadata(None, {"env_stack": "<TimeLimit<Sim of me>>"})["env_stack"] == f"<TimeLimit{WITHHELD}"
    )

"""These tests export trained runs as headers and scripts."""

import os
import re
import subprocess

import numpy as np
import pytest

import ppo_jax as pj
from bench import headers
from ppo_jax.export import rounding
from ppo_jax.export.__main__ import main
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.export.source import c, runners
from ppo_jax.export.source.printer import SIGNATURE
from ppo_jax.export.source.publish import Header, Script, publish
from ppo_jax.export.variant import Variant
from ppo_jax.export.verify import WrongModel
from ppo_jax.run import checkpoints
from ppo_jax.run.directory import RunDirectory
from tests.export.source.running import assert_same, in_c, in_python
from tests.processes import needs_godot


def export(*words):
    return main(list(map(str, words)))


def test_a_trained_memory_plays_its_env_as_the_onnx_model_does(recall_run, tmp_path, capsys):
    for name in ("recall.h", "recall.onnx"):
        assert export(recall_run, "--deterministic", "-o", tmp_path / name) == 0
    assert re.search(r"recall\.h: step .* weights, .* bytes of stack, within", capsys.readouterr().out)
    episodes = {"recall": headers.in_its_env(tmp_path / "recall.onnx", recall_run, 4)}
    assert episodes["recall"].starts.sum() == 4
    assert_same(in_c(tmp_path, episodes)["recall"], episodes["recall"].outputs, "recall")


def test_only_an_exported_policy_is_overwritten(halfway, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GODOT", str(tmp_path / "none"))
    (own := tmp_path / "player.gd").write_text("extends Node\n")
    assert export(halfway, "-o", own) == 2 and own.read_text() == "extends Node\n"
    assert "is not an exported policy" in capsys.readouterr().err
    assert export(halfway, "-o", tmp_path / "policy.gd") == 0
    Script(tmp_path / "policy.gd")


def test_a_run_that_samples_gives_a_header_that_takes_random_numbers(halfway, tmp_path, capsys):
    assert export(halfway, "--lean", "--weights", "int8", "--episodes", 2, "-o", tmp_path / "a.h") == 0
    printed, text = capsys.readouterr().out, (tmp_path / "a.h").read_text()
    assert "take its sampled_action" in printed and "Mean return over 2 episodes" in printed
    assert re.findall(r"(\w+ \w+\[\d+\]);  //", text) == [
        *("float obs[4]", "float random_uniform[2]"),
        *("int64_t action[1]", "int64_t sampled_action[1]", "float action_probs[2]"),
    ]
    assert "#define A_SAMPLE 1" in text and "const int8_t" in text and str(halfway) not in text


def test_without_godot_the_command_says_that_the_script_is_not_verified(
    halfway, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GODOT", str(tmp_path / "absent"))
    assert export(halfway, "--no-sample", "-o", tmp_path / "policy.gd") == 0
    printed = capsys.readouterr()
    assert printed.out.endswith("not verified.\n") and "since Godot was not found" in printed.err
    obs = np.float32([[0, 0, 0.2, 2], [0, 0, -0.2, -2]])
    expected = pj.load_policy(halfway).outputs(obs)
    del expected["sampled_action"]
    assert_same(in_python(tmp_path / "policy.gd", None, {"obs": obs}), expected, "script")


@pytest.fixture(scope="module")
def source(halfway):
    checkpoint = RunDirectory.open(halfway).checkpoint("latest")
    exporter = OnnxExporter.from_checkpoint(checkpoint, "agent", Variant(lean=True))
    return exporter, checkpoint, checkpoints.read(checkpoint)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("form", "variable", "text", "cause"),
    [
        (Header, "PATH", None, "no C compiler was found"),
        (Header, "CC", None, "which does not exist"),
        (Header, "CC", "echo for a board > main.exe; chmod +x main.exe", "cannot build a program that runs"),
        (Script, "GODOT", "echo 3.2.3.stable", "has the version '3.2.3.stable'"),
    ],
)
def test_a_machine_that_cannot_run_the_file_says_why(
    source, tmp_path, monkeypatch, form, variable, text, cause
):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, program(tmp_path / "tool", text) if text else str(tmp_path / "absent"))
    published = publish(*source, form(tmp_path / "policy"))
    assert published.parity_error is None and cause in published.why_unverified
    assert (tmp_path / "policy").exists()


@pytest.mark.parametrize(
    ("op", "code", "message"),
    [("Exp", "exp2f({a})", "its action_probs is off by"), ("Exp", "{a} +* 1", r"it does not run \(.*error")],
)
def test_a_wrong_header_does_not_replace_the_last_one(source, tmp_path, monkeypatch, op, code, message):
    monkeypatch.setattr(rounding, "SAMPLES", 0)  # a failure draws them all, which takes seconds
    monkeypatch.setitem(c._FLOATS, op, code)
    (path := tmp_path / "policy.h").write_text(SIGNATURE)
    with pytest.raises(WrongModel, match=f"The C header of step .* was not published: {message}"):
        publish(*source, Header(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == SIGNATURE


def test_a_script_that_godot_rejects_is_not_published(source, tmp_path, monkeypatch):
    monkeypatch.setenv("GODOT", program(tmp_path / "godot", "echo SCRIPT ERROR: Parse Error; echo 4.6"))
    with pytest.raises(WrongModel, match=r"it does not run \(SCRIPT ERROR: Parse Error\)"):
        publish(*source, Script(tmp_path / "policy.gd"))
    assert not (tmp_path / "policy.gd").exists()


@needs_godot
def test_godot_reports_an_error_in_a_script_and_does_not_hang(source, tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(Script, "text", lambda *_: "extends Nothing\n")
    with pytest.raises(WrongModel, match=r"it does not run \(SCRIPT ERROR"):
        publish(*source, Script(tmp_path / "policy.gd"))


@needs_godot
def test_godot_plays_our_game_with_no_trainer(tmp_path, capsys):
    pj.Trainer(None, pj.load_config("envs/godot_catch.yaml"), tmp_path / "run").run()
    script = tmp_path / "catch.gd"
    assert export(tmp_path / "run", "-o", script) == 0
    assert "of the policy." in capsys.readouterr().out
    game = [os.environ.get("GODOT", "godot"), "--headless", "--fixed-fps", "60", "--path", "envs/godot_catch"]
    said = subprocess.check_output([*game, f"--policy={script}", "--episodes=240"], text=True, timeout=120)
    assert float(said.split()[-1]) > 0.5  # random play earns about 0.04


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o policy.c", "ends in .onnx, .h or .gd"),
        ("-o 2nd.h", "does not begin with a letter"),
        ("-o math.h", "would hide the standard header"),
        ("-o policy.gd --profile godot", "a .gd file needs no plugin"),
        ("-o policy.h --weights float16", "cannot hold float16 weights. Use --weights int8"),
        ("-o policy.gd --weights int8", "cannot hold int8 weights. Leave the flag out"),
        ("-o policy.h --deterministic --sample", "cannot sample"),
        ("-o policy.onnx --deterministic --profile unity", "use --no-sample"),
    ],
)
def test_a_name_or_flag_that_does_not_apply_is_refused(
    halfway, tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    assert export(halfway, *words.split()) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())

"""The tutorial's files and commands work as they are written, in an empty folder."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from ppo_jax.__main__ import main
from ppo_jax.run.directory import RunDirectory
from tests.watch.serving import OPENER, viewer_thread

BLOCKS = re.findall(
    r"(?:Save this as `(\S+)`:\n\n)?```\w+\n(.*?)```", Path("docs/tutorial.md").read_text(), re.DOTALL
)


def test_the_tutorial(tmp_path, monkeypatch, capfd, quick_checkpoints):
    monkeypatch.chdir(tmp_path)
    for file, text in BLOCKS:
        if file:
            Path(file).write_text(text)
            continue
        for program, *words in map(shlex.split, text.splitlines()):
            if program != "ppo-jax":
                subprocess.run([program, *words], check=True)
            elif words[0] == "watch":
                with viewer_thread(*words[1:]) as (_, address):
                    assert b"<canvas" in OPENER.open(address).read()
            else:
                assert main(words) == 0

    said = capfd.readouterr().out
    scores = [
        RunDirectory.open(f"runs/{run}").checkpoint("best").score for run in ("cartpole", "boat", "vane")
    ]
    assert scores == pytest.approx([500, 80, 99], abs=1.5)
    assert "Resuming runs/boat" in said and "kept  obs as obs[0]" in said and "new   obs[1]" in said
    assert float(said.split()[-1]) == pytest.approx(-0.5, abs=0.05)

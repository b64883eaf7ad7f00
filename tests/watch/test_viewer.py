"""These tests run the viewer as a process, and use it through HTTP and in a headless browser."""

import base64
import io
import os
import subprocess

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from ppo_jax import train
from ppo_jax.run import history
from ppo_jax.watch.__main__ import main
from ppo_jax.watch.server import is_allowed_host
from tests.inference import walks
from tests.training import small
from tests.watch.serving import call, ending, viewer, viewer_process, wait_for


def test_the_page_follows_training_from_before_its_start_to_after_its_end(tmp_path, page):
    (run := tmp_path / "<img src=x onerror=alert(1)>").mkdir()
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with viewer(run) as url:
        page.goto(url)
        expect(page.locator("#message")).to_contain_text("Waiting for the first model")
        words = small.command(
            run, "checkpoint.every_seconds=1", "logging.every_iterations=50", **small.ENDLESS
        )
        with ending(small.launch(words)) as trainer:
            expect(playing := page.locator(".seat .step")).to_contain_text("Step")
            expect(playing).not_to_have_text(playing.inner_text())
            expect(page.locator("#status")).to_have_text("training")
            assert trainer.poll() is None
            trainer.kill()
        expect(page.locator("#status")).to_have_text("killed")
        newest = max(history.models_in(run / "exports/agent"))
        expect(playing).to_have_text(f"Step {newest:,}")
        expect(page.locator("h1")).to_have_text(run.name)
        assert page.locator(".seat img").evaluate("image => image.naturalWidth") > 300

        page.select_option("#beside", str(small.steps(run)[0]))
        expect(playing.nth(1)).to_have_text(f"Step {small.steps(run)[0]:,}")
        page.click("#pause")
        expect(page.locator("#pause")).to_have_text("Play")
        page.click("#restart")
        expect(page.locator(".seat .where").first).to_contain_text("turn 0")
        page.click("#advance")
        expect(page.locator(".seat .return")).to_have_text(["1", "1"])
    assert asked.count(url) == 1
    assert all(address.startswith((url, "data:")) for address in asked)


def test_controls_pruning_and_guards(cartpole_copy):
    before, (oldest, *_, newest) = small.contents(cartpole_copy), small.steps(cartpole_copy)
    with viewer(cartpole_copy) as url:
        control, first = f"{url}api/control", wait_for(url, lambda state: state["step"] == newest)
        wait_for(url, lambda state: state["frame"] > first["frame"])
        call(control, {"models": [newest, "latest"], "paused": True})
        wait_for(url, lambda state: len(state["seats"]) == 2 and state["paused"])
        call(control, {"advance": True})
        left, right = wait_for(url, lambda state: state["seats"][0]["episode_step"] == 1)["seats"]
        assert left == right and sum(left["branches"][0]["probs"]) == pytest.approx(1, abs=1e-4)
        assert call(f"{url}api/curve")["training"][-1][1] > 400

        assert call(control, {"speed": 0}) == call(control, {"models": ["../run.json"]}) == 400
        assert call(control, {"paused": False}, Origin="http://elsewhere.test") == 403
        assert call(f"{url}api/state", Host="elsewhere.test") == 403
        assert call(f"{url}run.json") == call(f"{url}%2e%2e/server.py") == 404
        assert small.contents(cartpole_copy) == before

        call(control, {"models": [oldest], "paused": False, "sample": True, "speed": 4})
        wait_for(url, lambda state: state["step"] == oldest)
        for model in cartpole_copy.glob(f"exports/agent/**/step-{oldest}.onnx"):
            model.unlink()
        pruned = wait_for(url, lambda state: state["seats"][0]["pruned"])
        assert wait_for(url, lambda state: state["frame"] > pruned["frame"])["step"] == oldest


def test_train_starts_a_viewer_that_outlives_it_and_a_rerun_replaces_it(tmp_path, page, capsys):
    words = small.command(tmp_path / "run", "--watch", env={"id": f"{os.getcwd()}/envs/corridor.py:Corridor"})

    def viewers():
        return [
            x for x in psutil.process_iter(["cmdline"]) if str(tmp_path / "run") in (x.info["cmdline"] or ())
        ]

    try:
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        url = next(line for line in output.splitlines() if line.startswith("Watch at")).split()[-1]
        wait_for(url, lambda state: state["step"] == 24 * small.BATCH)  # it polls, so it lags the trainer
        state = wait_for(url, lambda state: state["scenes"] and state["scenes"][0]["traces"])
        assert list(state["scenes"][0]["traces"]) == ["obs[0]"]  # for want of a renderer

        page.goto(url)
        page.click("#pause")
        wait_for(url, lambda state: state["paused"])
        (earlier,) = viewers()
        assert train.main(words[3:]) == 0 and f"Watch at {url}" in capsys.readouterr().out
        assert len(viewers()) == 1 and viewers() != [earlier]
        expect(page.locator("#pause")).to_have_text("Pause")
        expect(page.locator("#status")).to_have_text("finished")
    finally:  # the viewer is no child of ours, and also outlives a trainer that fails
        for process in viewers():
            process.kill()


@pytest.mark.parametrize(
    ("host", "bound", "allowed"),
    [
        ("localhost:9000", "127.0.0.1", True),
        ("[::1]:9000", "127.0.0.1", True),
        ("localhost.elsewhere.test", "127.0.0.1", False),
        ("192.0.2.1:8765", "127.0.0.1", False),
        ("192.0.2.1:8765", "0.0.0.0", True),
        ("elsewhere.test", "0.0.0.0", False),
    ],
)
def test_hosts(host, bound, allowed):
    assert is_allowed_host(host, bound) == allowed


def test_what_is_not_a_run_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "notes.txt").write_text("")
    assert [main([str(path)]) for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "absent")] == [
        2,
        2,
        2,
    ]


def test_a_game_plays_in_a_second_copy_in_real_time_which_ends_with_the_viewer(unity_run, tmp_path):
    report, returns = tmp_path / "report", []

    def has_scored(state):
        """Its actions are sampled, so it may arrive with the wrong key, for less. It never wanders."""
        returns.extend(seat["last_return"] for seat in state["seats"] if seat["last_return"] is not None)
        return returns and returns[-1] > 0.5

    with viewer_process(unity_run, f"env.kwargs.arguments=[--report, {report}]") as (process, url):
        state = wait_for(url, has_scored)
        (game,) = psutil.Process(process.pid).children()
        process.terminate()
        process.wait(20)
    assert state["is_game"] and min(returns) > 0 and not game.is_running()
    assert set(report.read_text().splitlines()) == {'{"time_scale": 1.0}'}  # which each reset sends


@pytest.mark.parametrize(("mode", "last_shade"), [("NextStep", 80), ("SameStep", 40)])
def test_a_vector_envs_first_env_is_shown_to_the_end_of_its_episode(walk_run, mode, last_shade):
    def shade(state):
        encoded = state["scenes"][0]["picture"].partition(",")[2]
        return Image.open(io.BytesIO(base64.b64decode(encoded))).getpixel((0, 0))[0]

    with viewer(walk_run, f"env.kwargs.mode={mode}", env=f"{walks.__file__}:three_walks") as url:
        frame = wait_for(url, lambda state: state["scenes"])["frame"]
        call(f"{url}api/control", {"paused": True, "restart": True})
        state = wait_for(url, lambda state: state["paused"] and state["frame"] > frame)
        shades = [shade(state)]
        for step in (1, 2):
            call(f"{url}api/control", {"advance": True})
            state = wait_for(url, lambda state, step=step: state["seats"][0]["episode_step"] == step)
            shades.append(shade(state))
    assert shades == [0, 40, last_shade] and not state["is_game"]
    assert state["seats"][0]["ended"] and state["seats"][0]["last_return"] == 4

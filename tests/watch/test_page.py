"""These tests use the page as a person would, and check that all on it is true."""

import json
import re
import shutil
import signal
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from playwright.sync_api import expect

import ppo_jax as pj
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.inference.actors import OnnxActor, Players
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.run import history
from ppo_jax.watch import playback
from tests import processes
from tests.conftest import made_once
from tests.training import small
from tests.training.small import BATCH
from tests.watch.serving import (
    call,
    control,
    settled,
    viewer,
    viewer_process,
    viewer_thread,
    wait_for,
    withhold,
)


class Offsets(gymnasium.Env):
    observation_space = Box(0, 1, (1,))
    action_space = Dict(a=Discrete(3, start=-1), b=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -float(action["b"][0]), False, False, {}


def offsets():
    return Offsets()


@pytest.fixture
def offsets_run(shared_folder):
    settings = {
        "env": {"id": "tests/watch/test_page.py:offsets", "workers": 0},
        "ppo": {"learning_rate": 0.1},
    }
    return made_once(shared_folder / "offsets", settings=settings | {"total_steps": 8 * BATCH})


@pytest.fixture
def continued(run):
    """A copy of `run` that has gone on with another force."""
    copy = shutil.copytree(run, run.with_name("continued"))
    small.train(copy, {"env": {"params": {"force": 0}}}, allow_changes=True)
    return copy


def pause(page, url):
    page.click("#pause")
    expect(page.locator("#pause")).to_have_text("Play")
    return wait_for(url, lambda state: state["paused"])


def shares(page):
    return page.locator(".seat").first.locator(".share").all_inner_texts()


def test_the_history_on_the_curve_and_what_each_card_says(cartpole_run, page):
    early = min(history.models_in(cartpole_run / "exports/agent/history"))
    with viewer(cartpole_run) as url:
        page.goto(url)
        page.select_option("#speed", "16")
        expect(page.locator(".which")).to_contain_text("latest")
        expect(page.locator(".name")).to_have_text(["left", "right"])
        expect(page.locator(".last")).to_have_text("500")
        pause(page, url)
        page.click("#curve", position={"x": 2, "y": 50})
        expect(page.locator(".step")).to_have_text(f"Step {early:,}")
        expect(page.locator(".last")).to_have_text("–")  # noqa: RUF001

        page.select_option("#beside", "best")
        expect(page.locator(".which").nth(1)).to_contain_text(
            "best, return 500 (500 to 500) in 128 test episodes"
        )
        while not control(url, advance=True)["seats"][0]["ended"]:
            pass
        expect(page.locator(".where").first).to_contain_text("ended")
        expect(page.locator(".last")).to_have_text(["–", "–"])  # noqa: RUF001
        page.click("#pause")
        expect(page.locator(".last-by").first).to_contain_text("seed")
        assert len(set(page.locator(".last-by").all_inner_texts())) == 1
        expect(page.locator(".tally").nth(1)).to_have_text(
            re.compile(r"Higher in (\d+) of \1 episodes, with a mean return of 500")
        )
        expect(page.locator(".tally").first).to_contain_text("Higher in 0 of")
        colours = page.locator(".seat h2").evaluate_all("all => all.map(x => getComputedStyle(x).color)")
        painted = page.locator("#curve").evaluate(
            """canvas => { const { data } = canvas.getContext("2d").getImageData(0, 5, canvas.width, 1);
            const colour = (_, x) => `rgb(${data.slice(4 * x, 4 * x + 3).join(", ")})`;
            return Array.from({ length: canvas.width }, colour); }"""
        )
        assert painted.index(colours[0]) < painted.index(colours[1])

        page.select_option("#metric", "entropy")
        wait_for(url, lambda state: state["metric"] == "entropy")
        logged = [[row["step"], row["entropy"]] for row in small.rows(cartpole_run)]
        assert call(f"{url}api/curve")["training"] == logged


def test_keys_work_after_any_click_and_labels_are_whole_at_any_width(cartpole_run, page):
    with viewer(cartpole_run) as url:
        page.goto(url)
        expect(page.locator(".step")).to_be_visible()
        for element in ("#restart", "#advance", "#pause", "#speed", "#model", "#metric"):
            if element in ("#restart", "#advance", "#pause"):
                with page.expect_response(f"{url}api/control"):  # or it could undo the call below
                    page.click(element)
            else:
                page.focus(element)  # as a click on it and on its present choice leaves it
            call(f"{url}api/control", {"paused": False, "speed": 0.1})
            page.wait_for_timeout(300)
            expect(page.locator("#pause")).to_have_text("Pause")
            page.keyboard.press("Space")
            before = wait_for(url, lambda state: state["paused"])
            page.focus(element)
            page.keyboard.press("ArrowRight")
            after = wait_for(url, lambda state, before=before: state["frame"] > before["frame"])
            assert after["seats"][0]["episode_step"] == before["seats"][0]["episode_step"] + 1
            assert (after["speed"], after["models"], after["metric"]) == (0.1, ["latest"], "episode_return")

        page.select_option("#model", str(small.steps(cartpole_run)[-1]))
        for width in (1200, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            room = page.locator("#model").evaluate(
                """menu => { const pen = document.createElement("canvas").getContext("2d");
                pen.font = getComputedStyle(menu).font;
                return menu.clientWidth - pen.measureText(menu.selectedOptions[0].text).width; }"""
            )
            assert room > 20 and all(re.fullmatch(r"\d+%", share) for share in shares(page))


def test_the_bars_and_the_value_are_those_of_the_pictured_state(taxi_run, page):
    env, policy = (
        gymnasium.make(next(x for x in gymnasium.registry if x.startswith("Taxi-"))),
        pj.load_policy(taxi_run),
    )
    with viewer_process(taxi_run) as (process, url):
        page.goto(url)
        seed = pause(page, url)["seed"]
        page.click("#restart")
        obs, info = env.reset(seed=seed)
        for turn in range(3):
            expect(page.locator(".where")).to_have_text(f"Seed {seed}, turn {turn}")
            outputs = policy.outputs(obs, info["action_mask"])
            assert shares(page) == [f"{100 * p:.0f}%" for p in outputs["action_probs"]]
            assert page.inner_text(".value").replace("\u2212", "-") == f"{outputs['value']:.4g}"
            obs, *_, info = env.step(int(outputs["action"]))
            page.click("#advance")
        expect(page.locator(".seat img")).to_be_visible()  # which pygame drew
        process.terminate()
        process.wait(20)


def test_two_behaviors(chase, page):
    *_, older, newest = small.steps(chase)
    arrive = withhold(chase, newest)
    evaluation = next(row for row in small.rows(chase, "eval.jsonl") if row["step"] == older)
    with viewer(chase) as url:
        page.goto(url)
        page.select_option("#speed", "16")
        expect(page.locator(".last")).not_to_have_text("–")  # noqa: RUF001
        pause(page, url)
        for name in ("runner", "hunter"):
            page.select_option("#behavior", name)
            label = f"{name}'s return {evaluation[f'{name}/episode_return']:.4g}".replace("-", "\u2212")
            expect(page.locator(f"#model option[value='{older}']")).to_contain_text(label)
            seat = wait_for(url, lambda state, name=name: state["behavior"] == name)["seats"][0]
            assert seat["last_return"] is None and seat["episode_step"] == 0
            space = pj.load_policy(chase, older, name).action_space
            expect(page.locator(".slider" if isinstance(space, Box) else ".choice")).to_have_count(
                space.shape[0] if isinstance(space, Box) else int(space.n)
            )

        page.click("#advance")
        held = wait_for(url, lambda state: state["seats"][0]["episode_step"] == 1)
        arrive()
        state = wait_for(url, lambda state: state["kept"][-1]["step"] == newest)
        assert (state["frame"], state["step"]) == (held["frame"], older)
        page.click("#pause")
        state = wait_for(url, lambda state: state["step"] == newest)
        assert state["seed"] > held["seed"] and state["seats"][0]["last_step"] is not None


def test_both_cards_meet_the_same_others_and_say_whose_numbers_they_show(chase, page):
    early, *_, newest = small.steps(chase)
    settings = EnvConfig(id="envs/chase.py:Chase", max_episode_steps=40, params={"reach": 0.4})
    steps = {"hunter": newest, "runner": early}
    players = Players(
        {name: OnnxActor(pj.load_policy(chase, x, name)) for name, x in steps.items()}, "runner"
    )
    env = open_env(settings, ForPlaying(0))

    def catches_runner_1_first(seed):
        EpisodeRunner(env, players, 1, seed).step()
        return env.buffers["runner"].decides[:2].tolist() == [False, True]

    seed = next(filter(catches_runner_1_first, range(100)))
    with closing(env), viewer(chase, "env.params.reach=0.4", seed=seed, paused=True) as url:
        page.goto(url)
        control(url, behavior="runner", models=[early, "latest"])
        expect(page.locator(".where")).to_have_text(
            [f"Seed {seed}, turn 0; with hunter of step {newest:,}"] * 2
        )
        expect(page.locator(".return-by")).to_have_text(["mean of 3 agents"] * 2)
        expect(page.locator(".seat").first.locator(".name")).to_have_text(
            ["stand", "left", "right", "down", "up"]
        )

        replay, seen = EpisodeRunner(env, players, 1, seed), set()
        seat = settled(url)["seats"][0]
        while not replay.is_finished:
            replay.choose()
            if len(in_play := np.flatnonzero(env.buffers["runner"].decides)):
                assert seat["value"] == pytest.approx(replay.turn.outputs["value"][in_play[0]], rel=1e-4)
                if in_play[0] not in seen:
                    expect(page.locator(".value-of").first).to_have_text(f"runner {in_play[0] + 1} of 3")
                    seen.add(in_play[0])
            replay.step()
            seat = control(url, advance=True)["seats"][0]
        assert len(seen) > 1
        assert seat["last_return"] == pytest.approx(replay.ended["runner"][0].episode_return, rel=1e-4)


def test_a_click_or_the_keyboard_chooses_any_agent_of_any_behavior(chase, page):
    settings = EnvConfig(id="envs/chase.py:Chase", max_episode_steps=40, params={"reach": 0.4})
    players = Players({x: OnnxActor(pj.load_policy(chase, None, x)) for x in ("hunter", "runner")}, "hunter")
    with closing(open_env(settings, ForPlaying(0))) as env:

        def catches_runner_2_first(seed):
            EpisodeRunner(env, players, 1, seed).step()
            return env.buffers["runner"].decides.tolist() == [True, False, True]

        seed = next(filter(catches_runner_2_first, range(100)))
        (replay := EpisodeRunner(env, players, 1, seed)).choose()
    values = replay.turns["runner"].outputs["value"]
    with viewer(chase, "env.params.reach=0.4", seed=seed, paused=True) as url:
        page.goto(url)
        expect(marked := page.locator(".agent.shown")).to_have_attribute("title", "hunter 1, in play")
        page.click(".agent[title^='runner 3']")
        expect(marked).to_have_attribute("title", "runner 3, in play")
        expect(page.locator(".name")).to_have_text(["stand", "left", "right", "down", "up"])
        assert settled(url)["seats"][0]["value"] == pytest.approx(values[2], rel=1e-4)

        page.keyboard.press("Tab")
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("ArrowLeft")
        expect(page.locator(".value-of")).to_have_text("runner 2 of 3")
        assert settled(url)["seats"][0]["value"] == pytest.approx(values[1], rel=1e-4)
        page.click("#advance")
        expect(page.locator(".actions-of")).to_contain_text("runner 2 of 3 is not in play")
        assert settled(url)["seats"][0]["value"] is None
        page.click(".follow")
        expect(marked).to_have_attribute("title", "hunter 1, in play")


def test_the_curve_marks_its_lessons(chase, page):
    second = next(row["step"] for row in small.rows(chase) if row["lesson"] == 1)
    page.add_init_script(
        """window.written = {}; const { prototype } = CanvasRenderingContext2D, { fillText } = prototype;
        prototype.fillText = function (text, x, y) { written[text] = x; fillText.call(this, text, x, y); };"""
    )
    with viewer(chase) as url:
        page.goto(url)
        expect(page.locator("#lessons")).to_contain_text(
            f"Lessons: 0 (<i>long arms</i>) from step 0; 1 from step {second:,}."
        )
        at = page.evaluate("written")
    per_step = (at["2K"] - at["0"]) / 2000
    assert at["lesson 0: <i>long arms</i>"] == pytest.approx(at["0"] + per_step * second / 2)
    assert at["lesson 1"] == pytest.approx(at["0"] + per_step * (second + 8 * BATCH) / 2)


def test_no_model_gets_the_episodes_of_an_earlier_one_or_of_other_actions(run, page):
    *_, older, newest = small.steps(run)
    arrive = withhold(run, newest)
    with viewer(run) as url:
        page.goto(url)
        control(url, models=["latest", older], speed=64)
        expect(page.locator(".tally").first).to_contain_text("Higher in")
        pause(page, url)
        arrive()
        page.click("#restart")
        expect(page.locator(".step").first).to_have_text(f"Step {newest:,}")
        expect(page.locator(".tally")).to_contain_text(["have not both ended an episode"] * 2, timeout=5000)
        expect(page.locator(".last-by").first).to_contain_text(f"by step {older:,}")

        control(url, advance=True)
        expect(page.locator(".where").first).to_contain_text("turn 1")
        page.select_option("#sample", label="most likely")
        expect(page.locator(".where")).to_contain_text(["turn 0"] * 2, timeout=5000)
        expect(page.locator(".last")).to_have_text(["–", "–"])  # noqa: RUF001


def test_an_episode_in_which_a_newer_model_took_over_names_both(run, page):
    *_, older, newest = small.steps(run)
    arrive = withhold(run, newest)
    with viewer(run, "env.max_episode_steps=10", paused=True) as url:
        page.goto(url)
        control(url, paused=False, speed=0.01)
        before = wait_for(url, lambda state: state["seats"][0]["episode_step"])["seats"][0]
        arrive()
        assert wait_for(url, lambda state: state["step"] == newest)["seats"][0]["value"] != before["value"]
        expect(page.locator(".return-by")).to_have_text(both := f"by steps {older:,} to {newest:,}")
        while not control(url, paused=True, advance=True)["seats"][0]["ended"]:
            pass
        expect(page.locator(".last-by")).to_contain_text(both)
        control(url, advance=True)
        expect(page.locator(".return-by")).to_be_hidden()


def test_both_cards_play_in_the_env_of_the_newer_model(continued, run, page):
    older = small.steps(run)[-1]
    for part in (f"checkpoints/{older}", "exports"):
        shutil.copytree(run / part, continued / part, dirs_exist_ok=True)
    with viewer(continued) as url:
        page.goto(url)
        control(url, models=[older, "latest"], speed=64)
        expect(page.locator(".tally").first).to_have_text(re.compile(r"0 of (\d+) episodes and tied in \1,"))


def test_quick_choices_all_count_and_the_arrow_steps_from_a_button(halfway, page):
    first, second = small.steps(halfway)[:2]
    with viewer(halfway) as url:
        page.goto(url)
        expect(page.locator("#beside")).to_be_visible()
        page.evaluate(
            """choices => choices.forEach(([id, value]) =>
            Object.assign(document.getElementById(id), { value }).dispatchEvent(new Event("change")))""",
            [["beside", str(first)], ["model", str(second)]],
        )
        expect(page.locator(".step")).to_have_text([f"Step {second:,}", f"Step {first:,}"], timeout=10_000)

        taken = settled(url)["controls_taken"]
        page.locator("#pause").evaluate("button => { button.click(); button.click(); }")
        assert not wait_for(url, lambda state: state["controls_taken"] == taken + 2)["paused"]
        page.dblclick("#pause")
        assert not wait_for(url, lambda state: state["controls_taken"] == taken + 4)["paused"]

        control(url, paused=True, restart=True)
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".where").first).to_contain_text("turn 1", timeout=10_000)
        expect(page.locator("#advance")).to_be_focused()


def test_the_viewer_of_a_trainer_stays_for_a_hidden_tab_and_ends_once_that_is_closed(
    halfway, page, monkeypatch
):
    trainer = processes.start(["sleep", "600"])
    with viewer_thread(halfway, trainer=trainer.pid) as (playing, url):
        page.goto(url)
        expect(page.locator(".step")).to_be_visible()
        # A hidden tab gets no frames, and a frozen one no timers either.
        page.evaluate("() => { window.requestAnimationFrame = window.setTimeout = () => {}; }")
        processes.end(trainer)
        monkeypatch.setattr(playback, "_ABANDONED_SECONDS", 0.5)
        page.wait_for_timeout(1500)
        assert not playing.done()
        page.close()
        playing.result(timeout=30)


def test_the_highlighted_model_is_chosen_while_others_arrive(cartpole_copy, page):
    newest = small.steps(cartpole_copy)[-1]
    shutil.rmtree(cartpole_copy / "exports/agent/history")
    arrive = withhold(cartpole_copy, newest)
    with viewer(cartpole_copy) as url:
        page.goto(url)
        page.click("#model")
        highlighted = page.locator("#model option").nth(3).get_attribute("value")
        for _ in range(3):
            page.keyboard.press("ArrowDown")
        arrive()
        expect(page.locator(".step")).to_have_text(f"Step {newest:,}")
        page.keyboard.press("Enter")
        expect(page.locator(".step")).to_have_text(f"Step {int(highlighted):,}")


def test_the_page_follows_its_folder(run, continued, taxi_run, page):
    with viewer(run) as url:
        page.goto(url)
        expect(page.locator("#status")).to_have_text("stopped")
        record = small.record(run) | {"status": "failed", "error": "<b>NaN</b> appeared"}
        (run / "run.json").write_text(json.dumps(record))
        expect(page.locator("#message")).to_have_text("Training failed: <b>NaN</b> appeared")

        shutil.copytree(continued, run, dirs_exist_ok=True)
        expect(page.locator("#message")).to_contain_text("other env settings, and the env now has those")
        state = wait_for(url, lambda state: state["seats"][0]["last_step"] == 24 * BATCH)
        assert state["seats"][0]["last_return"] < 100  # with no force, the pole falls

        shutil.rmtree(run)
        expect(page.locator("#status")).to_have_text("deleted")
        expect(page.locator(".seat")).to_have_count(0)
        shutil.copytree(taxi_run, run.with_name("next")).rename(run)
        expect(page.locator("#env")).to_contain_text("taxi")
        expect(page.locator("#message")).to_contain_text("was replaced")
        expect(page.locator(".choice")).to_have_count(6)


def test_a_server_that_is_suspended_or_restarted(halfway, page):
    with viewer_process(halfway) as (process, url):
        page.goto(url)
        expect(page.locator("#status")).to_have_text("stopped")
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#status")).to_have_text("disconnected", timeout=10_000)
    page.select_option("#speed", "4")
    page.select_option("#sample", "true")
    with viewer_process(halfway, port=url.rstrip("/").rpartition(":")[2]):
        expect(page.locator("#status")).to_have_text("stopped")
        expect(page.locator("#speed")).to_have_value("1")
        expect(page.locator("#sample")).to_have_value("")


def test_self_play_has_the_same_side_and_opponent_in_both_cards(connect_four, page):
    with viewer(connect_four) as url:
        page.goto(url)
        page.select_option("#beside", "latest")
        page.select_option("#speed", "4")
        for side, player in (("first", 1), ("second", 2)):
            expect(page.locator(".where")).to_contain_text([f"the {side} side, against a random player"] * 2)
            expect(page.locator(".value-of")).to_have_text([f"player {player} of 2"] * 2)
        page.select_option("#speed", "16")
        expect(page.locator(".name")).to_have_text([f"column {n}" for n in range(1, 8)] * 2)
        expect(page.locator(".tally").first).to_have_text(
            re.compile(r"in 0 of (\d+) episodes and tied in \1,")
        )
        seats = wait_for(url, lambda state: (state["seats"][0]["tally"] or {}).get("episodes", 0) > 3)[
            "seats"
        ]
        assert seats[0] == seats[1] and seats[0]["tally"]["higher"] == 0


def test_a_bare_model_shows_the_values_and_the_bounds_of_its_actions(offsets_run, page):
    model = offsets_run / "policy.onnx"
    assert pj.load_policy(model).outputs(np.ones(1, np.float32))["action_mean"] < -1.1
    with viewer(model, env="tests/watch/test_page.py:offsets") as url:
        page.goto(url)
        expect(page.locator(".key, .choice .name")).to_have_text(["a", "\u22121", "0", "1"])
        expect(page.locator(".slider > :not(.track)")).to_have_text(["b", "\u22121", "1", "\u22121.00"])
        assert [x.get_attribute("id") for x in page.locator("select:visible").all()] == ["speed", "sample"]

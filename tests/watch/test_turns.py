"""Turn-based games in the viewer. Scripted clicks and keys stand for a person."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.classic import tictactoe_v3
from playwright.sync_api import expect

import ppo_jax as pj
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.inference.actors import FunctionActor, Players
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.watch import server
from ppo_jax.watch.duel import Duel, Outcomes, Side, sides_of
from ppo_jax.watch.moves import Moves
from ppo_jax.watch.observation import observation_blocks
from ppo_jax.watch.recording import RecordingSession
from ppo_jax.watch.server import Controls, Move
from tests.training import small
from tests.watch.serving import control, settled, viewer, wait_for, withhold

AUCTION = EnvConfig(id="tests/watch/auction.py:Auction")
CELLS = ["a3", "a2", "a1", "b3", "b2", "b1", "c3", "c2", "c1"]  # in the order of PettingZoo's actions
DIGITS = "147258369"


def play_out(page, policy, person, make_move, before_move=lambda: None):
    """Plays a game on the page and in PettingZoo, where the two must agree. Returns the person's reward."""
    env = tictactoe_v3.env()
    env.reset()
    policy.reset()
    while not any(env.terminations.values()):
        obs = env.observe(env.agent_selection)
        if env.agent_selection != person:
            env.step(int(policy(obs, obs["action_mask"])))
            continue
        legal = sorted(np.flatnonzero(obs["action_mask"]), key=DIGITS.__getitem__)
        expect(enabled := page.locator(".move:enabled")).to_have_count(len(legal))
        assert [button.get_attribute("title") for button in enabled.all()] == [CELLS[x] for x in legal]
        before_move()
        make_move(legal[-1])
        env.step(legal[-1])
    reward = env.rewards[person]
    expect(page.locator(".turn")).to_contain_text({1: "You won", 0: "A draw", -1: "You lost"}[reward])
    expect(page.locator(".move:enabled")).to_have_count(0)
    return reward


def record(*rewards):
    return "{} won, {} drawn, {} lost".format(*map(rewards.count, (1, 0, -1)))


def test_games_by_mouse_and_keyboard_against_a_model_with_memory(tic_tac_toe, tmp_path, page):
    run = shutil.copytree(tic_tac_toe, tmp_path / "run")
    *_, older, newest = small.steps(run)
    policies = {step: pj.load_policy(run, step) for step in (older, newest)}
    arrive = withhold(run, newest)

    def try_what_is_refused():
        """It also lets a newer model arrive in the middle of the game."""
        moves = settled(url)["seats"][0]["moves"]
        choices = moves["branches"][0]["choices"]
        taken, free = (next(x["choice"] for x in choices if x["legal"] == legal) for legal in (False, True))
        page.keyboard.press(DIGITS[taken])
        for position, wrong, why in [
            *((moves["position"], x, "not legal") for x in ([taken], [9], [free, free], [])),
            ("an earlier one", [free], "another position"),
        ]:
            seat = control(url, move={"position": position, "choices": wrong})["seats"][0]
            assert why in seat["play"]["refusal"] and seat["moves"] == moves
        arrive()
        assert wait_for(url, lambda state: state["kept"][-1]["step"] == newest)["step"] == older

    def click(cell):
        page.click(f".move[title={CELLS[cell]}]")

    def begin_with_arrows(cell):
        """From the top left of the empty board, they lead to the last cell."""
        if page.locator(".move:disabled").count():
            return click(cell)
        for key in ["ArrowUp", *["ArrowDown", "ArrowRight"] * 2, "Enter"]:
            page.keyboard.press(key)

    with viewer(run) as url:
        page.goto(url)
        page.select_option("#side", "second")
        checks = [try_what_is_refused]
        first = play_out(page, policies[older], "player_2", click, lambda: checks and checks.pop()())
        expect(page.locator(".tally")).to_have_text(f"Your games against this model: {record(first)}.")
        ended = settled(url)
        assert control(url, speed=64, advance=True)["scenes"] == ended["scenes"]
        assert not {"value", "branches"} & ended["seats"][0].keys()

        page.keyboard.press("n")
        expect(page.locator(".step")).to_have_text(f"You against step {newest:,}")
        second = play_out(page, policies[newest], "player_2", lambda x: page.keyboard.press(DIGITS[x]))
        page.select_option("#side", "first")
        page.set_viewport_size({"width": 360, "height": 800})
        third = play_out(page, policies[newest], "player_1", begin_with_arrows)
        expect(page.locator(".tally")).to_have_text(
            f"Your games against this model: {record(second, third)}. "
            f"Against all: {record(first, second, third)}."
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_waiting_agent_keeps_the_numbers_of_its_last_decision(tic_tac_toe):
    with viewer(tic_tac_toe, paused=True) as url:
        moving = settled(url)["seats"][0]
        waiting = control(url, advance=True)["seats"][0]
        other = control(url, agent={"behavior": "player", "slot": 1})["seats"][0]
        again = control(url, agent={"behavior": "player", "slot": 0})["seats"][0]
    assert [seat["agents"][0]["states"] for seat in (moving, waiting)] == [
        ["acts", "waits"],
        ["waits", "acts"],
    ]
    assert moving["value"] == waiting["value"] == again["value"] is not None
    assert moving["branches"] == waiting["branches"] == again["branches"]
    assert (other["agent"], other["value"], other["shown"]["has_model"]) == ("player 2 of 2", None, False)


def test_a_click_on_a_bare_models_board_plays_that_column_once(connect_four, page):
    with viewer(connect_four / "policy.onnx", env="envs/connect_four.py:ConnectFour", paused=True) as url:
        page.goto(url)
        page.select_option("#side", "first")
        expect(page.locator(".turn")).to_have_text("Your move.")
        box = page.locator(".board img").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 490 / 1200, box["y"] + box["height"] / 2)  # the third hole
        page.mouse.down()
        page.mouse.up()
        expect(page.locator(".recent")).to_contain_text("you: column 3 · player 2 of 2: column")
        posted = settled(url)["controls_posted"]
        page.mouse.down(click_count=2)  # the rest of a double click, after the model's answer
        page.mouse.up(click_count=2)
        page.keyboard.down("5")
        expect(page.locator(".recent")).to_contain_text("you: column 5 · player 2 of 2: column")
        page.keyboard.down("5")  # which repeats
        page.keyboard.press("6")
        expect(page.locator(".recent")).to_contain_text("you: column 6")
        assert settled(url)["controls_posted"] == posted + 2


@pytest.mark.parametrize(("price", "outcome"), [(2, "lost"), (4, "drawn"), (6, "won")])
def test_a_person_is_told_no_secret_until_the_game_has_ended(price, outcome):
    with closing(open_env(AUCTION, ForPlaying(renders=True))) as env:
        players = Players(
            {"bidder": FunctionActor(env.info.specs["bidder"], lambda *_: np.array([4, 1]))}, "bidder"
        )
        duel = Duel(env, players, 0, sides_of(env.info, players)["second"], 0, None, Outcomes())
        duel.advance(60)
        seat = duel.describe()
        assert seat["play"]["agent"] == "bidder 1 of 3" and "picture" not in duel.scene()
        assert duel.scene()["observation"] == [{"name": "obs, where it is not 0", "text": "[1]=7"}]
        for _ in range(2):
            duel.play(Move(position=seat["moves"]["position"], choices=[price, 0]))
        duel.advance(60)
    play = duel.describe()["play"]
    assert [move["name"] for move in play["recent"]] == [f"<b>{price}</b>, quietly"]
    assert play["outcome"] == outcome and sum(play["tally"].values()) == 1 and "picture" in duel.scene()


def test_a_move_among_thousands_is_found_by_its_name_and_recorded(tmp_path, page):
    env, listener = open_env(AUCTION, ForPlaying(renders=True)), server.listen(server.LOOPBACK, 0)
    session = RecordingSession(env, None, None, tmp_path / "demos.npz", 0)
    serving = server.serving(session, listener, server.LOOPBACK)
    with closing(env), listener, ThreadPoolExecutor() as pool, serving as is_serving:
        recording = pool.submit(session.run, is_serving, 3)
        page.goto(f"http://{server.LOOPBACK}:{listener.getsockname()[1]}/")
        for price, sees in ((2998, 9), (1234, 7), (0, 8)):
            expect(page.locator(".observation pre")).to_have_text(f"[1]={sees}")
            page.click(".move[title=loudly]")
            page.fill(".search", "123")
            assert "<b>1232</b>" in (found := page.locator(".move").all_inner_texts())
            assert "<b>1233</b>" not in found and len(found) < 24
            page.fill(".search", f"<b>{price}</b>")
            page.keyboard.press("Enter")
        recording.result(60)
    assert np.load(tmp_path / "demos.npz")["action"].tolist() == [[1234, 1], [0, 1], [2998, 1]]


def test_a_held_key_records_one_move(tmp_path):
    settings = EnvConfig(id="pettingzoo.classic.connect_four_v3:env")
    with closing(open_env(settings, ForPlaying())) as env:
        session = RecordingSession(env, None, None, tmp_path / "demos.npz", 0)
        session.inbox.post(Controls(keys=["4"], speed=64.0))
        rounds = iter(range(10, -1, -1))
        session.run(lambda: bool(session.state(scenes=False) and next(rounds)), episodes=1)
        assert session.state(scenes=False)["seats"][0]["episode_step"] == 2


def roster(agents, takes_turns=True):
    return Roster(BehaviorSpec(Discrete(2), Discrete(2, start=5)), agents, takes_turns=takes_turns)


def test_the_sides_are_those_that_take_turns_and_meet_a_model():
    env = EnvInfo("env", {"fox": roster(1), "goose": roster(2), "wind": roster(1, takes_turns=False)})
    geese = {"goose, first": Side("goose", 0), "goose, second": Side("goose", 1)}
    assert sides_of(env, Players({"fox": object()}, "fox")) == geese
    assert sides_of(env, Players({"goose": object()}, "goose")) == {"fox": Side("fox", 0), **geese}


@pytest.mark.parametrize("areas", [[None], [(0, 0, 2, 1), None], [(0, 0, 1), None], ["left", None], 3])
def test_areas_that_do_not_fit_leave_named_buttons(areas):
    moves = Moves(EnvInfo("env", {"fox": roster(2)}, action_areas=areas), "fox")
    moves.offer(None)
    offered = json.loads(json.dumps(moves.describe()))
    assert "action_areas are not used" in moves.note
    assert [(x["name"], x["area"]) for x in offered["branches"][0]["choices"]] == [("5", None), ("6", None)]
    assert moves.accept(Move(position=offered["position"], choices=[1])) == {"action": 6}


def test_a_board_without_a_picture_is_written_plane_by_plane():
    board = np.zeros((1, 2, 2, 3))
    board[0, 0, 1, 0], board[..., 2] = 1, 0.5
    assert observation_blocks({"obs.board": board, "obs.action_mask": np.ones((1, 4))}, 0) == [
        {"name": "obs.board[:, :, 0]", "text": ". 1\n. ."},
        {"name": "obs.board[:, :, 2]", "text": "all 0.5"},
    ]

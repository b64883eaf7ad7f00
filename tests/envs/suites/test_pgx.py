"""The adapter of Pgx against Pgx itself, and its pictures against the moves that were made."""

import contextlib

import jax
import numpy as np
import pytest

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.episode_rules import episode_key
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.envs.suites import find

pgx = pytest.importorskip("pgx")


def test_turns_masks_and_rewards_are_those_of_pgx_stepped_directly():
    game, random, ends = pgx.make("tic_tac_toe"), np.random.default_rng(0), set()
    init, step = jax.jit(game.init), jax.jit(game.step)
    with contextlib.closing(open_env(EnvConfig(id="pgx:tic_tac_toe"), ForPlaying())) as env:
        buffers = env.buffers["player"]
        for seed in range(20):
            env.reset(seed)
            starts = (init(episode_key(seed, episode, 0)) for episode in range(99))
            state = next(x for x in starts if buffers.decides[x.current_player])  # only that is drawn by lot
            while not state.terminated:
                mover = int(state.current_player)
                assert buffers.decides[mover] and buffers.waits[1 - mover] and not buffers.done.any()
                np.testing.assert_array_equal(buffers.obs["obs"][mover], state.observation)
                np.testing.assert_array_equal(buffers.mask[mover], state.legal_action_mask)
                action = random.choice(np.flatnonzero(state.legal_action_mask))
                buffers.actions["action"][[mover, 1 - mover]] = action, (action + 1) % 9
                env.step()
                state = step(state, action)
                np.testing.assert_array_equal(buffers.reward, state.rewards)
            assert buffers.terminated.all()
            ends.add(tuple(buffers.reward))
    assert ends == {(1, -1), (-1, 1), (0, 0)}


def after(task, *names):
    """Returns an env, and its states before and after each of the named moves."""
    env, game = find("pgx", task)(), pgx.make(task)
    states, step = [jax.jit(game.init)(jax.random.key(0))], jax.jit(game.step)
    for name in names:
        states.append(step(states[-1], env.action_names.index(name)))
    return env, jax.device_get(states)


@pytest.mark.parametrize(
    ("task", "moves", "choices"),
    [
        ("tic_tac_toe", ("b3", "a1"), (1, 6)),
        ("connect_four", ("column 2", "column 7"), (1, 6)),
        ("hex", ("b11", "a10"), (1, 11)),
    ],
)
def test_a_move_is_drawn_in_its_area_and_changes_no_other_piece(task, moves, choices):
    env, states = after(task, *moves)
    pictures, colours = [env.render(state, {}) for state in states], []
    height, width, _ = pictures[0].shape
    for choice, old, new in zip(choices, pictures, pictures[1:], strict=False):
        is_changed = (old != new).any(2) & (np.arange(width) < 0.83 * width)  # without the list of players
        y, x = ((np.argwhere(is_changed) + 0.5) / (height, width)).T
        left, top, right, bottom = env.action_areas[choice]
        assert left <= x.min() < x.max() <= right and top <= y.min() < y.max() <= bottom
        colours.append(np.median(new[is_changed], 0))
    assert np.abs(colours[0] - colours[1]).max() > 50


def test_a_picture_of_poker_shows_only_the_card_of_the_player_to_move():
    env, (state,) = after("kuhn_poker")
    game, mover = pgx.make("kuhn_poker"), int(state.current_player)

    def picture(own, other, **changes):
        dealt = state.replace(_cards=np.roll([own, other], mover), **changes)
        return env.render(dealt.replace(observation=game.observe(jax.device_put(dealt))), {}).tobytes()

    assert picture(0, 1) == picture(0, 2) != picture(1, 2)
    assert picture(0, 1, terminated=np.True_) != picture(0, 2, terminated=np.True_)

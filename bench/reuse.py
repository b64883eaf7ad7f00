"""Checks that imported and grown policies keep what they had learned, and what a teacher saves.

    python -m bench.reuse [imported] [grown] [distilled]

`imported` needs the test extra, for Stable-Baselines3 and rsl_rl, and `grown` the box2d extra.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import ppo_jax as pj
from bench import peer_models
from bench.features import SEEDS, Claim, evaluate, main, quietly, train, train_alone
from ppo_jax.run.directory import RunDirectory
from ppo_jax.run.logs import EVALUATIONS, read_rows

TOLERANCE, FIRST, LATER = 1e-5, 10, 40
SWING_UP = "envs/swing_up.yaml"
STUDENT = "network.critic_only=[privileged]", "network.memory={}"

_PENDULUM: dict[str, Any] = {"n_envs": 4, "n_steps": 1024, "gamma": 0.9}
_CARTPOLE: dict[str, Any] = {
    "n_envs": 8,
    "n_steps": 32,
    "batch_size": 256,
    "gamma": 0.98,
    "gae_lambda": 0.8,
}
PEERS = {
    "PPO, Pendulum": (
        "Pendulum-v1",
        functools.partial(peer_models.stable_baselines3, steps=300_000, **_PENDULUM),
    ),
    "RecurrentPPO, CartPole": (
        "CartPole-v1",
        functools.partial(
            peer_models.stable_baselines3,
            steps=100_000,
            recurrent=True,
            policy_kwargs={"lstm_hidden_size": 32},
            **_CARTPOLE,
        ),
    ),
    "rsl_rl, Pendulum": ("Pendulum-v1", functools.partial(peer_models.rsl_rl, iterations=300)),
}
# By what is added: the parent's settings, the child's, and the parent's part of the child's observation.
GROWN: dict[str, tuple[list[str], list[str], Callable[[Any], Any]]] = {
    "Pendulum: a sensor, an action, wider bounds": (
        ["pendulum"],
        ["pendulum", "env.id=bench/grown_envs.py:BrakedPendulum"],
        lambda obs: obs[..., :3],
    ),
    "CartPole: a Dict leaf, a choice, wider layers": (
        ["cartpole"],
        ["cartpole", "env.id=bench/grown_envs.py:NoisyCartPole", "network.hidden=[128,128]"],
        lambda obs: obs["state"],
    ),
    "Swing-up: a memory, wider layers": (
        [SWING_UP],
        [SWING_UP, "network.memory={}", "network.hidden=[96,96]"],
        lambda obs: obs,
    ),
    "LunarLander: a clock": (
        ["lunarlander"],
        ["lunarlander", "env.wrappers=[gymnasium.wrappers:TimeAwareObservation]"],
        lambda obs: obs[..., :8],
    ),
}


def own_episode(run: Path, env: gym.Env) -> tuple[list[Any], list[dict[str, np.ndarray]]]:
    """Plays an episode with a run's model. Returns its observations, and the model's outputs for them."""
    actor, reader, (obs, _) = pj.load_policy(run), pj.load_policy(run), env.reset(seed=0)
    episode, ended = [], False
    while not ended:
        episode.append(obs)
        obs, _, *ends, _ = env.step(actor(obs, sample=False))
        ended = any(ends)
    return episode, [reader.outputs(obs) for obs in episode]


def returns_after_updates(start: Path, folder: Path, updates: int, *overrides: str) -> list[float]:
    """Trains from a run at step 0 with its settings, and evaluates after each update in the same episodes."""
    config = RunDirectory.open(start).config()
    assert config.env.num_envs and config.ppo.rollout_steps
    scoring = "eval.every_steps=1", "eval.episodes=128", "eval.confirm_episodes=0", "eval.sample=false"
    quiet = "checkpoint.keep_best=0", "export.history=0", "eval.stop_at_return=null"
    stop = "--stop-at-step", updates * config.env.num_envs * config.ppo.rollout_steps
    words = "--resume-from", start, "--allow-changes", *scoring, *quiet, *overrides
    quietly("train", *words, *stop, "--run-dir", folder)
    return [row["episode_return"] for row in read_rows(folder / EVALUATIONS)]


def claims_of_training_on(what: str, starts: Sequence[Path]) -> Iterator[Claim]:
    before, curves = [], []
    for start in starts:
        folder = start.with_name(f"{start.name}-on")
        before += returns_after_updates(start, folder / "still", 1, "ppo.learning_rate=0")
        warm = returns_after_updates(start, folder / "warm", LATER)
        curves.append((warm, returns_after_updates(start, folder / "cold", FIRST, "ppo.warmup_iterations=0")))
    losses = [
        [max(first - min(x), 0) / abs(first) for x in (warm[:FIRST], warm, cold)]
        for first, (warm, cold) in zip(before, curves, strict=True)
    ]
    yield Claim(f"{what}: return at step 0", [f"{x:.0f}" for x in before], True)
    yield Claim(
        f"{what}: largest loss in {FIRST} updates; in {LATER}; in {FIRST} without the warm-up",
        ["; ".join(f"{x:.1%}" for x in own) for own in losses],
        all(own[0] < 0.05 for own in losses),
    )


def claim_of_acting(what: str, errors: Sequence[float]) -> Claim:
    return Claim(
        f"{what}: largest difference in an episode", [f"{x:.1g}" for x in errors], max(errors) <= TOLERANCE
    )


def imported(folder: Path) -> Iterator[Claim]:
    for index, (what, (env_id, make)) in enumerate(PEERS.items()):
        runs, errors = [folder / f"{index}-{seed}" for seed in SEEDS], []
        for seed, run in zip(SEEDS, runs, strict=True):
            model = make(folder, seed, env_id)  # type: ignore[operator]
            quietly("import-model", *model.arguments, f"seed={seed}", "total_steps=1e6", "-o", run)
            episode, outputs = own_episode(run, gym.make(env_id))
            errors.append(float(np.abs([x["action"] for x in outputs] - model.act(np.array(episode))).max()))
        yield claim_of_acting(what, errors)
        yield from claims_of_training_on(what, runs)


def grown(folder: Path) -> Iterator[Claim]:
    for index, (what, (of_parent, of_child, view)) in enumerate(GROWN.items()):
        runs, errors = [folder / f"{index}-{seed}" for seed in SEEDS], []
        for seed, run, parent in zip(SEEDS, runs, train_alone(folder / str(index), *of_parent), strict=True):
            quietly(
                "train",
                *of_child,
                f"seed={seed}",
                "--init-from",
                parent,
                "--stop-at-step",
                0,
                "--run-dir",
                run,
            )
            episode, outputs = own_episode(run, _gymnasium_env(run))
            old = pj.load_policy(parent)
            errors.append(
                max(_gap(old.outputs(view(obs)), own) for obs, own in zip(episode, outputs, strict=True))
            )
        yield claim_of_acting(what, errors)
        yield from claims_of_training_on(what, runs)


def _gymnasium_env(run: Path) -> gym.Env:
    settings = RunDirectory.open(run).config().env
    if settings.wrappers:
        return gym.wrappers.TimeAwareObservation(gym.make(str(settings.id)))
    return pj.to_gymnasium(str(settings.id))


def _gap(old: dict[str, np.ndarray], new: dict[str, np.ndarray]) -> float:
    """Compares two distributions over the old actions. Wider bounds clip the action itself less."""
    names = old.keys() & {"action_probs", "action_mean", "action_std"}
    return max(float(np.abs(old[name] - new[name][: len(old[name])]).max()) for name in names)


def distilled(folder: Path) -> Iterator[Claim]:
    teachers = train(folder / "teacher", SWING_UP)
    scores = [evaluate(teacher, "--episodes", 100)["episode_return"] for teacher in teachers]
    yield Claim("The teacher's return", [f"{x:.0f}" for x in scores], True)

    def steps(name: str, taught: bool, *overrides: str) -> Iterator[float]:
        for seed, teacher, score in zip(SEEDS, teachers, scores, strict=True):
            stopping = "eval.every_steps=1", f"eval.stop_at_return={0.9 * score}", "checkpoint.keep_best=0"
            words = *STUDENT, *stopping, *overrides, *[f"distill.teacher={teacher}"] * taught
            quietly("train", SWING_UP, *words, f"seed={seed}", "--run-dir", run := folder / f"{name}-{seed}")
            last = read_rows(run / EVALUATIONS)[-1]
            yield last["step"] if last["episode_return"] >= 0.9 * score else math.inf

    alone = list(steps("alone", False))
    yield Claim(
        "Steps to 90% of it without privileged observations, by PPO alone", [f"{x:,}" for x in alone], True
    )
    for what, overrides in (("beside the reward", ()), ("with distill.only", ("distill.only=true",))):
        own = list(steps(str(len(overrides)), True, *overrides))
        holds = all(4 * x <= y and x < math.inf for x, y in zip(own, alone, strict=True))
        yield Claim(f"The same with the teacher, {what}", [f"{x:,}" for x in own], holds)


if __name__ == "__main__":
    sys.exit(main({part.__name__: part for part in (imported, grown, distilled)}, __doc__))

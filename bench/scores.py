"""Trains presets through the command line, and scores each policy.onnx in its reference env.

    python -m bench.scores [PRESET ...] [key.path=value ...] [--seeds 0 1 2]

Playing takes onnxruntime and the reference env alone, and nothing of ppo_jax.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import onnxruntime

from bench import common

EPISODES = 100
FIRST_SEED = 10_000  # apart from the episodes that training evaluates on


class Goal(NamedTuple):
    env: str
    score: float
    by_step: int | None = None
    by_seconds: int | None = None
    episodes: int = EPISODES


GOALS = {
    "cartpole": Goal("CartPole-v1", 495),
    "pendulum": Goal("Pendulum-v1", -170),
    "acrobot": Goal("Acrobot-v1", -82),
    "mountaincar": Goal("MountainCar-v0", -110),
    "mountaincar_continuous": Goal("MountainCarContinuous-v0", 90),
    "lunarlander": Goal("LunarLander-v3", 245, 1_000_000),
    "hopper": Goal("Hopper-v4", 2400, 1_000_000),
    "halfcheetah": Goal("HalfCheetah-v4", 3000, 1_000_000),
    "minatar_breakout": Goal("Breakout-MinAtar", 40, 10_000_000),
    "atari_pong_small": Goal("ale-vector:Pong", 18, by_seconds=1800, episodes=32),
}


class Trial(NamedTuple):
    seed: int
    score: float
    steps: int
    wall_seconds: float
    cpu_seconds: float


def _act(session: onnxruntime.InferenceSession, obs: Any) -> np.ndarray:
    return session.run(["action"], {"obs": np.asarray(obs, np.float32)})[0]


def play_gymnasium(session: onnxruntime.InferenceSession, env_id: str, episodes: int) -> np.ndarray:
    env, returns = gymnasium.make(env_id), np.zeros(episodes)
    for episode in range(episodes):
        obs, ended = env.reset(seed=FIRST_SEED + episode)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(_act(session, obs[None])[0])
            returns[episode] += float(reward)
            ended = terminated or truncated
    env.close()
    return returns


def play_gymnax(session: onnxruntime.InferenceSession, env_id: str, episodes: int) -> np.ndarray:
    import gymnax
    import jax

    env, params = gymnax.make(env_id)

    def keys(t: Any) -> jax.Array:
        return jax.random.split(jax.random.fold_in(jax.random.key(FIRST_SEED), t), episodes)

    @jax.jit
    def step(t: int, state: Any, action: Any) -> Any:
        return jax.vmap(env.step, (0, 0, 0, None))(keys(t), state, action, params)[:-1]

    obs, state = jax.vmap(env.reset, (0, None))(keys(0), params)
    returns, playing, t = np.zeros(episodes), np.ones(episodes, bool), 0
    while playing.any():
        t += 1
        obs, state, reward, *endings = step(t, state, _act(session, obs))  # gymnax 1.x gives two endings
        returns += np.where(playing, reward, 0)
        playing &= ~np.any(endings, 0)
    return returns


def play_atari(session: onnxruntime.InferenceSession, env_id: str, episodes: int) -> np.ndarray:
    """Plays the first whole game of each of ALE's envs, with frames of the size that the model takes."""
    import ale_py

    frames, height, width = session.get_inputs()[0].shape[1:]
    game = env_id.removeprefix("ale-vector:").lower()
    envs = ale_py.AtariVectorEnv(
        game, episodes, stack_num=frames, img_height=height, img_width=width, reward_clipping=False
    )
    obs, returns, playing = envs.reset(seed=FIRST_SEED)[0], np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(session.run(["action"], {"obs": obs})[0])
        returns += np.where(playing, reward, 0)
        playing &= ~(terminated | truncated)
    return returns


def score(model: Path, env_id: str, episodes: int = EPISODES) -> tuple[float, int]:
    """The mean return of the most likely actions, and the steps that the model was trained for."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    play = play_gymnax if env_id.endswith("-MinAtar") else play_gymnasium
    returns = (play_atari if env_id.startswith("ale-vector:") else play)(session, env_id, episodes)
    return float(returns.mean()), int(session.get_modelmeta().custom_metadata_map["step"])


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def trial(preset: str, seed: int, overrides: list[str], folder: Path) -> Trial:
    run = tempfile.mkdtemp(prefix=f"{preset}-{seed}-", dir=folder)  # new, so that nothing is resumed
    command = [sys.executable, "-m", "ppo_jax.train", preset, *overrides, f"seed={seed}", "--run-dir", run]
    began, cpu_began = time.monotonic(), _children_seconds()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wall, cpu = time.monotonic() - began, _children_seconds() - cpu_began
    if done.returncode:
        sys.exit(f"Training {preset} with seed {seed} failed:\n{done.stderr}")
    # Another process plays, since jax in this one would take the accelerator from the next trainer.
    goal = GOALS[preset]
    result = Trial(
        seed, *common.in_fresh_process(score, Path(run, "policy.onnx"), goal.env, goal.episodes), wall, cpu
    )
    print(f"{preset}, seed {seed}: {result.score:,.1f} after {wall:.0f} s ({cpu:.0f} s of CPU)", flush=True)
    return result


def miss(goal: Goal, trials: list[Trial]) -> str | None:
    mean, steps = statistics.mean(t.score for t in trials), max(t.steps for t in trials)
    if mean < goal.score:
        return f"{mean:,.1f} is below {goal.score:,g}"
    if goal.by_step and steps > goal.by_step:
        return f"it took {steps:,} steps, and the target allows {goal.by_step:,}"
    if goal.by_seconds and (seconds := max(t.wall_seconds for t in trials)) > goal.by_seconds:
        return f"it took {seconds:,.0f} s, and the target allows {goal.by_seconds:,}"
    return None


def _row(preset: str, trials: list[Trial]) -> list[str]:
    return [
        f"`{preset}`",
        GOALS[preset].env,
        f"{max(t.steps for t in trials):,}",
        f"{GOALS[preset].score:,g}",
        f"{statistics.mean(t.score for t in trials):,.1f}",
        "; ".join(f"{t.score:,.1f}" for t in trials),
        f"{statistics.median(t.wall_seconds for t in trials):.0f} s",
        f"{statistics.median(t.cpu_seconds for t in trials):.0f} s",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("words", nargs="*", metavar="PRESET, key.path=value", help=f"default: {' '.join(GOALS)}")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training; default: 0 1 2")
    add("--keep", type=Path, metavar="DIR", help="leave the runs here")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    presets = [word for word in args.words if "=" not in word] or list(GOALS)
    if unknown := [preset for preset in presets if preset not in GOALS]:
        parser.error(f"{unknown[0]} has no target. The choices are: {', '.join(GOALS)}.")

    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        results = {name: [trial(name, seed, overrides, folder) for seed in args.seeds] for name in presets}
    header = ["preset", "env", "steps", "target", "mean", "by seed", "wall time", "CPU time"]
    print(common.table(header, [_row(name, trials) for name, trials in results.items()]))
    misses = {name: why for name, trials in results.items() if (why := miss(GOALS[name], trials))}
    for name, why in misses.items():
        print(f"MISSED {name}: {why}.")
    if args.json:
        figures = {name: [t._asdict() for t in trials] for name, trials in results.items()}
        report = {"machine": common.machine(), "overrides": overrides, "trials": figures, "misses": misses}
        common.write_json(args.json, report)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())

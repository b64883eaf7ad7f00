"""Times the `cpu` workload on Gymnasium's vector CartPole, beside Stable-Baselines3.

    python -m bench.vector_speed [--rounds 3] [--seconds 10]

Stable-Baselines3 runs twice: on its own DummyVecEnv, as people use it, and on the very same vector env. All
take turns, each in a fresh process. Start-up is left out.
"""

import argparse
import sys
import tempfile
from typing import Any

from bench import common, contenders
from bench.workloads import WORKLOADS

TARGET = 10.0
WORK = WORKLOADS["cpu"]


def ppo_jax(seconds: float) -> float:
    import ppo_jax as pj
    from ppo_jax.cli import benchmark

    config = benchmark.changed(pj.Config(**WORK.settings()), env={"id": "gymnasium-vector:CartPole-v1"})
    return benchmark.time_training(config, seconds)[0].steps_per_second()


def sb3(seconds: float) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return contenders.sb3(WORK, seconds, 0, cache)["steps_per_second"]


def sb3_on_vector_env(seconds: float) -> float:
    """It learns from the steps that reset an env, which costs it no time."""
    import gymnasium
    from stable_baselines3.common.vec_env import VecEnv

    class Adapter(VecEnv):
        def __init__(self) -> None:
            self._env, self._infos = (
                gymnasium.make_vec("CartPole-v1", WORK.envs),
                [dict[str, Any]()] * WORK.envs,
            )
            super().__init__(WORK.envs, self._env.single_observation_space, self._env.single_action_space)

        def reset(self) -> Any:
            return self._env.reset(seed=0)[0]

        def step_async(self, actions: Any) -> None:
            self._result = self._env.step(actions)

        def step_wait(self) -> Any:
            obs, reward, terminated, truncated, _ = self._result
            return obs, reward, terminated | truncated, self._infos

        def get_attr(self, *args: Any, **kwargs: Any) -> Any:
            return [None] * WORK.envs

        close = set_attr = env_method = env_is_wrapped = get_attr  # type: ignore[assignment]

    with tempfile.TemporaryDirectory() as cache:
        return contenders.sb3(WORK, seconds, 0, cache, Adapter())["steps_per_second"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    trainers = {
        "ppo_jax": ppo_jax,
        "Stable-Baselines3": sb3,
        "Stable-Baselines3, same env": sb3_on_vector_env,
    }
    turns = [
        [common.in_fresh_process(f, args.seconds) for f in trainers.values()] for _ in range(args.rounds)
    ]
    speeds = [common.spread(column) for column in zip(*turns, strict=True)]
    ratios = [speeds[0]["median"] / speed["median"] for speed in speeds]
    rows = [
        [name, "{median:,.0f} ({low:,.0f} to {high:,.0f})".format(**speed), f"{ratio:.1f}"]
        for name, speed, ratio in zip(trainers, speeds, ratios, strict=True)
    ]
    print(common.table(["trainer", "steps/s", "ppo_jax's ratio"], rows))
    return int(ratios[1] < TARGET)


if __name__ == "__main__":
    sys.exit(main())

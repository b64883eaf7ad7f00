"""Times ppo_jax and Brax's PPO on a MuJoCo Playground task, with Playground's settings for it.

    python -m bench.playground TASK --brax-python VENV/bin/python [--num-envs N] [--iterations N] [--rounds N]

Brax's PPO needs a jax before 0.10, so it runs in a venv of its own. They take turns, and neither evaluates.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import common


def brax_settings(task: str, num_envs: int | None, iterations: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns Playground's settings for a short run of `num_envs` envs, and the task's config."""
    from ppo_jax.envs.suites.playground import ppo_settings

    settings, task_config = ppo_settings(task)
    if num_envs:
        settings["batch_size"] = settings["batch_size"] * num_envs // settings["num_envs"]
        settings["num_envs"] = num_envs
    settings["num_timesteps"] = batch_size(settings) * settings["action_repeat"] * iterations
    return settings, task_config


def batch_size(settings: dict[str, Any]) -> int:
    return settings["batch_size"] * settings["num_minibatches"] * settings["unroll_length"]


def time_ppo_jax(task: str, settings: dict[str, Any], task_config: dict[str, Any]) -> list[float]:
    """Returns the seconds from the start to the end of each iteration."""
    import jax

    import ppo_jax as pj
    from ppo_jax.importers.playground import convert

    seconds = []

    class Stopwatch(pj.Callback):
        def on_metrics(self, row: Any) -> None:
            seconds.append(time.perf_counter() - began)

    converted = convert(task, settings, task_config).settings | {"eval": {"enabled": False}}
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")  # so that both compile
        began = time.perf_counter()
        pj.Trainer(pj.Config(**converted), run_dir=f"{folder}/run", callbacks=[Stopwatch()]).run()
    return seconds


def time_brax(python: str, task: str, settings: dict[str, Any], iterations: int) -> list[float]:
    """Returns the seconds from the start to the end of each iteration."""
    command = [
        python,
        "-P",
        str(Path(__file__).with_name("brax_ppo.py")),
        task,
        json.dumps(settings),
        str(iterations),
    ]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    parser.add_argument(
        "--brax-python", required=True, help="the Python of a venv with playground and jax<0.10"
    )
    parser.add_argument("--num-envs", type=int, help="by default Playground's, which suits a GPU")
    parser.add_argument("--iterations", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    settings, task_config = common.in_fresh_process(brax_settings, args.task, args.num_envs, args.iterations)
    rows = []
    for _ in range(args.rounds):
        timings = {
            "ppo_jax": common.in_fresh_process(time_ppo_jax, args.task, settings, task_config),
            "Brax": time_brax(args.brax_python, args.task, settings, args.iterations),
        }
        for name, seconds in timings.items():
            iteration = (seconds[-1] - seconds[0]) / (args.iterations - 1)
            rows.append([name, f"{batch_size(settings) / iteration:,.0f}", f"{seconds[0]:.0f}"])
    print(common.machine()["device"])
    print(common.table(["trainer", "steps a second", "seconds to the end of the first iteration"], rows))


if __name__ == "__main__":
    main()

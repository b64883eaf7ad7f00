"""Times the real trainer, and recommends a number of envs from such timings."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config
from ppo_jax.config.values import merged
from ppo_jax.envs.opener import ForTraining, open_env
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import STOP, Callback, CallbackAction
from ppo_jax.training.env_settings import checked_config
from ppo_jax.training.trainer import Trainer

ENOUGH_ITERATIONS = 100
_NEARLY = 0.9
_ROW_STEPS = 32_768  # between logged rows, so that logging costs what it does in a long run


class Stopwatch(Callback):
    """Stops a run `seconds` after its first row. The first iteration is slow, and is left out."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.rows: list[tuple[float, int]] = []

    def on_metrics(self, row: Mapping[str, Any]) -> CallbackAction | None:
        self.rows.append((row["elapsed_seconds"], row["step"]))
        return STOP if self.rows[-1][0] - self.rows[0][0] >= self._seconds else None

    def steps_per_second(self) -> float:
        (began, first), (ended, last) = self.rows[0], self.rows[-1]
        return (last - first) / (ended - began)


def changed(config: Config, **sections: Any) -> Config:
    return Config(**merged(config.model_dump(exclude_unset=True), sections))


def time_training(config: Config, seconds: float, env: Any = None) -> tuple[Stopwatch, dict[str, Any]]:
    """Trains for that long in a directory that is then deleted. Also returns its run.json."""
    batch = (config.env.num_envs or 1) * (config.ppo.rollout_steps or 1)
    config = changed(
        config,
        total_steps=batch * 2**30,
        eval={"enabled": False, "stop_at_return": None, "patience": None},
        logging={
            "every_iterations": config.logging.every_iterations or max(_ROW_STEPS // batch, 1),
            "wandb": None,
        },
    )
    stopwatch = Stopwatch(seconds)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        Trainer(env, config, folder, callbacks=[stopwatch]).run()
        return stopwatch, json.loads(Path(folder, "run.json").read_bytes())


def time_env_counts(config: Config, counts: Sequence[int] | None, seconds: float) -> Iterator[dict[str, Any]]:
    """Yields a timing for each number of envs, all with the config's own rollout length."""
    with contextlib.closing(open_env(config.env, ForTraining(config))) as env:
        on_host, steps = not env.info.traceable, checked_config(env.info, config, 1).ppo.rollout_steps
    if not env.info.lockstep:
        counts = counts or [config.env.num_envs or 1]  # each copy is a process
    assert steps is not None
    speeds = [0.0]
    for count in counts or [4**n for n in (range(4) if on_host else range(2, 10))]:
        trial = changed(
            config,
            env={"num_envs": count},
            ppo={"rollout_steps": steps},
            checkpoint={"every_steps": None, "every_seconds": None},
            logging={"every_iterations": 1 if on_host else max(_ROW_STEPS // (8 * count * steps), 1)},
        )
        try:
            if not env.info.num_envs:  # the timing has no budget, from which to choose the minibatches
                trial = checked_config(env.info, trial)
            stopwatch, record = time_training(trial, seconds)
        except UsageError as error:
            yield {"num_envs": count, "refused": str(error)}
            continue
        speeds.append(stopwatch.steps_per_second())
        yield {
            "num_envs": count,
            "steps_per_second": round(speeds[-1], 1),
            "iterations": -(-config.total_steps // (count * steps)),
            "start_seconds": record["last_start"]["prepare_seconds"],
        }
        if not counts and speeds[-1] < 1.05 * speeds[-2]:
            return


def recommend(trials: Sequence[Mapping[str, Any]]) -> tuple[int, str]:
    """Returns the fewest envs that are nearly the fastest, and why. Fewer envs learn more from each step."""
    timed = [trial for trial in trials if "steps_per_second" in trial]
    if not timed:
        raise UsageError(f"No env count could be timed. {trials[0]['refused']}")
    learning = [trial for trial in timed if trial["iterations"] >= ENOUGH_ITERATIONS] or timed[:1]
    fastest = max(trial["steps_per_second"] for trial in learning)
    choice = next(trial for trial in learning if trial["steps_per_second"] >= _NEARLY * fastest)
    reason = f"the fewest that come within {1 - _NEARLY:.0%} of the best speed"
    if _NEARLY * max(trial["steps_per_second"] for trial in timed) > choice["steps_per_second"]:
        reason = f"more would be faster, but would leave total_steps under {ENOUGH_ITERATIONS} iterations"
    return choice["num_envs"], reason

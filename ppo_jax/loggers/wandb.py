"""Logs to Weights & Biases, with one W&B run for a run directory across all its restarts."""

import heapq
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_jax.config.schema import Config, WandbConfig
from ppo_jax.envs.sharing import shared_settings
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import Callback, Result
from ppo_jax.run.logs import EVALUATIONS, METRICS, iter_rows
from ppo_jax.run.sent_steps import SentSteps
from ppo_jax.utils import variables
from ppo_jax.utils.json import json_safe


class WandbCallback(Callback):
    """Sends each row of the logs to W&B once.

    W&B cannot take a row back, so the rows that a resumed run repeats are skipped. Rows that W&B never
    saw, because it was switched on later, are sent at the start.
    """

    def __init__(self, settings: WandbConfig) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UsageError(
                f"logging.wandb needs the wandb package ({error}). Install it with: pip install wandb"
            ) from None
        self._wandb: Any = wandb
        self._settings = settings
        self._place = variables.expanded(settings.model_dump(exclude={"mode"}), "logging.wandb")
        self._run: Any = None

    def on_start(self, run_dir: Path, config: Config, step: int) -> None:
        run_id = json.loads((run_dir / "run.json").read_bytes())["run_id"]
        (run_dir / "wandb").mkdir(exist_ok=True)
        try:
            self._run = self._wandb.init(
                id=run_id,
                resume="allow",
                name=run_dir.name,
                dir=str(run_dir),
                **self._place,
                # None leaves the choice to WANDB_MODE, which a cluster without a network may set.
                mode="offline" if self._settings.mode == "offline" else None,
                reinit="create_new",  # not the process's global run, which may be another trainer's
                settings=self._wandb.Settings(
                    console="off",  # it would log every redraw of the bar
                    x_disable_meta=True,  # it would send the command line, with any env.kwargs
                ),
            )
        except self._wandb.Error as error:
            raise UsageError(
                f"Weights & Biases did not start: {error}\n"
                "Check logging.wandb and `wandb login`, or set logging.wandb.mode=offline."
            ) from None
        self._run.config.update(shared_settings(config), allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

        self._sent = SentSteps(run_dir, self._settings, run_id)
        logged = (zip(itertools.repeat(log), iter_rows(run_dir / log)) for log in (METRICS, EVALUATIONS))
        for log, row in heapq.merge(*logged, key=lambda entry: entry[1]["step"]):
            if row["step"] <= step:
                self._send(log, row)

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self._send(METRICS, row)

    def on_evaluation(self, row: Mapping[str, Any]) -> None:
        self._send(EVALUATIONS, row)

    def on_checkpoint(self, step: int, path: Path) -> None:
        self._run.summary["checkpoint_step"] = step

    def on_export(self, step: int, path: Path) -> None:
        self._run.summary["model_step"] = step

    def on_end(self, result: Result) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            run.summary["status"] = result.status
            run.finish(exit_code=int(result.status == "failed"))

    def _send(self, log: str, row: Mapping[str, Any]) -> None:
        values = {key: value for key, value in json_safe(row).items() if value is not None}
        step = values.pop("step")
        if step > self._sent.step(log):
            prefix = "eval/" if log == EVALUATIONS else ""
            # `step` is a column, and not W&B's own counter, which refuses an evaluation that arrives late.
            self._run.log({"step": step} | {prefix + key: value for key, value in values.items()})
            self._sent.add({log: step})

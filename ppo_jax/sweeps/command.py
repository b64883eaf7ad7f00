"""Does the work of `sweep` and of `train --seeds`."""

import argparse
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from ppo_jax.config.schema import Config
from ppo_jax.errors import UsageError
from ppo_jax.run.callbacks import Result
from ppo_jax.run.changes import with_settings
from ppo_jax.run.scoring import Objective
from ppo_jax.sweeps import ranking, trials
from ppo_jax.utils import files, process
from ppo_jax.utils.console import info
from ppo_jax.utils.json import infinity_as_text, json_text


def run(
    args: argparse.Namespace,
    load: Callable[[Sequence[str]], Config],
    varied: Sequence[str],
    samples: int | None,
    seconds: Callable[[], float | None],
) -> list[Result]:
    """Trains every trial with every seed, prints and writes their ranking, and returns the results.

    Args:
        load: Gives the command's config, with more overrides.
        seconds: What is left of the time limit.
    """
    base = load([])
    tried = trials.trials(varied, samples, args.seeds, base.seed)
    seeds = range(base.seed, base.seed + args.seeds)
    configs = {
        f"trial-{number}-seed-{seed}" if varied else f"seed-{seed}": load(
            [*trials.overrides(trial), f"seed={seed}"]
        )
        for number, trial in enumerate(tried)
        for seed in seeds
    }
    objective, *others = {Objective.of(config.eval) for config in configs.values()}
    if others:
        raise UsageError(
            "A sweep ranks its trials by one score. Give eval.metric and eval.minimize one value."
        )

    with process.loading_libraries():
        from ppo_jax.sweeps.together import train_together
        from ppo_jax.training import env_changes
        from ppo_jax.training.request import RunRequest

    request = RunRequest.of(None, base, args.run_dir, args.init_from, None, False)
    folder = request.run_dir
    if args.run_dir is None:
        grid = hashlib.sha256(json.dumps(varied).encode()).hexdigest()[:8]
        requests = {
            name: RunRequest.of(request.env, config, name, args.init_from, None, False)
            for name, config in configs.items()
        }
        folder, note = env_changes.choose(
            Path(f"{folder}-sweep-{grid}" if varied else f"{folder}-seeds"),
            lambda path: [(run, path / name) for name, run in requests.items()],
        )
        if note:
            info(note)
    trials.check_folder(folder)
    if mirror := base.checkpoint.mirror:
        configs = {
            name: with_settings(config, {"checkpoint": {"mirror": f"{mirror.rstrip('/')}/{name}"}})
            for name, config in configs.items()
        }
    results = train_together(
        {folder / name: config for name, config in configs.items()},
        request.env,
        init_from=args.init_from,
        allow_changes=args.allow_changes,
        time_limit=seconds(),
        stop_at_step=args.stop_at_step,
    )
    entries = ranking.rank(
        tried, [results[i : i + len(seeds)] for i in range(0, len(results), len(seeds))], objective
    )
    info(ranking.table(entries))
    if folder.is_dir():
        with files.writing_the_run():
            files.write_text(folder / "ranking.json", json_text(infinity_as_text(entries)))
            with files.publishing(folder / "ranking.png") as draft:
                draft.write_bytes(ranking.picture(entries))
        info(f"The runs, ranking.json and ranking.png are in {folder}")
    if unfinished := sum(result.status not in ("finished", "failed") for result in results):
        info(f"{unfinished} of the runs are not finished. Rerun the command to continue them.")
    return results

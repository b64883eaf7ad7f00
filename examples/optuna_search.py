"""This script tunes hyperparameters with Optuna. ppo_jax trains each batch of trials as one program.

    pip install optuna
    python examples/optuna_search.py [key.path=value ...] [--batches 3] [--batch-size 8]

The study is kept beside the runs, so running this again resumes it.
"""

import argparse
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import ppo_jax as pj

# None of these changes an array's shape, so a whole batch shares one compiled program.
SPACE: dict[str, optuna.distributions.BaseDistribution] = {
    "ppo.learning_rate": optuna.distributions.FloatDistribution(1e-4, 1e-2, log=True),
    "ppo.gamma": optuna.distributions.FloatDistribution(0.85, 0.999),
    "ppo.clip": optuna.distributions.FloatDistribution(0.1, 0.4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--folder", type=Path, default=Path("runs/optuna"))
    args = parser.parse_intermixed_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="pendulum",
        direction="maximize",
        storage=optuna.storages.JournalStorage(JournalFileBackend(str(args.folder / "study.log"))),
        sampler=optuna.samplers.TPESampler(n_startup_trials=args.batch_size, constant_liar=True),
        load_if_exists=True,
    )
    while len(study.trials) < args.batches * args.batch_size or study.get_trials(states=[TrialState.RUNNING]):
        while len(trials := study.get_trials(states=[TrialState.RUNNING])) < args.batch_size:
            study.ask(SPACE)  # an interrupted batch is still there, and its runs continue
        runs = {
            args.folder / f"trial-{trial.number}": pj.load_config(
                "pendulum",
                ["total_steps=3e5", *args.overrides, *(f"{key}={x}" for key, x in trial.params.items())],
            )
            for trial in trials
        }
        for trial, result in zip(trials, pj.train_together(runs), strict=True):
            if result.status == "finished":
                study.tell(trial.number, result.score)
            else:
                study.tell(trial.number, state=TrialState.FAIL)
    best = study.best_trial
    print(
        f"Best: {best.value:.4g} with {best.params}: {args.folder / f'trial-{best.number}' / 'policy.onnx'}"
    )


if __name__ == "__main__":
    main()

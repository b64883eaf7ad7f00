"""`python -m ppo_jax.evaluate` scores the ONNX model of a run, or a model file."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_jax.cli import common
from ppo_jax.errors import UsageError

_MOST_MODELS = 10  # in a round robin, by default


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("evaluate", "Play episodes with the ONNX model, and print the mean return.")
    common.add_model_arguments(parser, episodes=100, seed=None)
    add = parser.add_argument
    common.add_sample_argument(parser)
    add("--against", metavar="WHO", help="the other agents: random, a step of this run, a run or a model")
    add("--video", type=Path, metavar="FILE", help="also record one episode, as .gif or .mp4")
    add("--side-by-side", action="store_true", help="the video shows an early, a middle and the best model")
    add("--compare", action="store_true", help="also play the checkpoint; exit status 1 if the two differ")
    add("--time-scale", type=float, metavar="X", help="for a game; default: 1, which is real time")
    add("--round-robin", action="store_true", help="play the run's models against each other, and rank them")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--models", metavar="A,B,...", help="those of the round robin: steps, latest or best")
    count = common.number_from(2, 1000)
    which("--max-models", type=count, metavar="N", help=f"in the round robin; default: {_MOST_MODELS}")
    return parser


def _check_round_robin(args: argparse.Namespace, is_run: bool) -> None:
    """Refuses flags that would be ignored."""
    if not args.round_robin:
        if args.models is not None or args.max_models:
            raise UsageError("--models and --max-models choose the models of --round-robin. Add that flag.")
        return
    if not is_run:
        raise UsageError(f"--round-robin plays the models of a run, and {args.source} is none. Give a run.")
    for name in ("step", "behavior", "against", "video", "side_by_side", "compare"):
        if getattr(args, name):
            flag = name.replace("_", "-")
            raise UsageError(
                f"--{flag} is for one model, and --round-robin plays many. Leave one of them out."
            )


def _score_lines(who: str, scores: dict[str, Any]) -> list[str]:
    interval, is_model = scores["confidence_interval"], scores.get("player") != "random"
    lines = [
        f"{who}: mean return {scores['episode_return']:.5g}"
        + (" (95% interval {:.5g} to {:.5g})".format(*interval) if interval else "")
        + f" over {scores['episodes']:,} episodes of {scores['episode_length']:.4g} steps"
        + (
            ", with sampled actions."
            if scores["sample"]
            else ", with the most likely actions." * is_model or "."
        )
    ]
    return lines + [f"  {key} {value:.4g}" for key, value in scores.items() if key.startswith("env/")]


def _as_text(report: dict[str, Any]) -> str:
    lines = []
    for name, scores in report.get("behaviors", {}).items():
        lines += _score_lines(f"{name}, played by {scores['player']}", scores)
    lines = lines or _score_lines(f"Step {report['step']:,}", report)
    if report["episodes_cut"]:
        lines.append("{episodes_cut:,} of the {episodes:,} episodes were cut short.".format(**report))
    if count := report["episodes_faulted"]:
        lines.append(f"{count:,} more ended in a fault of the env, and are left out.")
    if "wins" in report:
        lines.append("Against {against}: {wins} wins, {draws} draws, {losses} losses.".format(**report))
    if compared := report.get("compare"):
        lines.append(
            f"On the same seeds, with the most likely actions, the model earns "
            f"{compared['model_return']:.5g}, and the checkpoint {compared['checkpoint_return']:.5g}."
        )
        if first := compared["first_difference"]:
            where = "step {step} of episode {episode}, seed {seed}".format(**first)
            lines.append(f"The model first differs at {where}: {first['cause']}.")
        else:
            lines.append(f"They agree at every step, to within {compared['largest_error']:.1g}.")
    if "eval_params" in report:
        lines.append(f"The episodes had eval.params: {json.dumps(report['eval_params'])}.")
    if "time_scale" in report:
        lines.append(f"The game ran at time scale {report['time_scale']:g}.")
    if "video" in report:
        lines.append(f"Wrote {report['video']}")
    return "\n".join(lines)


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)

    from ppo_jax.run.mirror.download import local_copy

    with local_copy(args.source) as (args.source, _):
        return _evaluate(args)


def _evaluate(args: argparse.Namespace) -> int:
    from ppo_jax.inference.load import default_policy, run_at

    policy = default_policy(args.source, args.step, args.behavior)  # before jax, so that it fails quickly

    from ppo_jax.envs.simulators import at_time_scale
    from ppo_jax.inference import env_config, video
    from ppo_jax.inference.evaluation import Evaluation
    from ppo_jax.utils import devices
    from ppo_jax.utils.console import info
    from ppo_jax.utils.json import json_safe

    devices.use_cpu()
    run = run_at(args.source)
    _check_round_robin(args, bool(run))
    if args.video:
        video.check_name(args.video)
    if args.side_by_side and not (args.video and run):
        raise UsageError(
            "--side-by-side records three models of a run. Give a run's directory, and --video FILE."
        )
    of_env = [word for word in args.overrides if not word.startswith("eval.params")]
    settings = env_config.in_real_time(env_config.env_settings(args.source, policy, args.env, of_env), of_env)
    if args.time_scale is not None:
        settings = at_time_scale(settings, args.time_scale)
    eval_params = env_config.eval_params(run.config().eval if run else None, args.env, args.overrides)
    evaluation = Evaluation(
        args.source, policy, settings, args.episodes, args.seed, args.sample, args.against, eval_params
    )
    extras: dict[str, Any] = {"eval_params": eval_params} if eval_params else {}
    if run and args.round_robin:
        from ppo_jax.inference.round_robin import round_robin

        named = None if args.models is None else [name.strip() for name in args.models.split(",")]
        standings = round_robin(run, evaluation, named, args.max_models or _MOST_MODELS)
        info(json.dumps(json_safe(standings.as_json() | extras)) if args.json else standings.as_text())
        return 0
    if args.compare:
        from ppo_jax.inference.compare import compare

        extras["compare"] = compare(args.source, policy, evaluation.open, args.episodes)
    if args.video:
        evaluation.record(args.video.expanduser(), args.side_by_side)
        extras["video"] = str(args.video)
    report = {"step": policy.step, **evaluation.score(), **extras}
    info(json.dumps(json_safe(report)) if args.json else _as_text(report))
    return 1 if args.compare and extras["compare"]["first_difference"] else 0


if __name__ == "__main__":
    sys.exit(main())

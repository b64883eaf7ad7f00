"""`python -m ppo_jax.evaluate` scores the ONNX model of a run, or a model file."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_jax.cli import common
from ppo_jax.errors import UsageError

if TYPE_CHECKING:
    from ppo_jax.config.schema import EnvConfig
    from ppo_jax.export.runtime import OnnxPolicy


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("evaluate", "Play episodes with the ONNX model, and print the mean return.")
    common.add_model_arguments(parser, episodes=100, seed=None)
    add = parser.add_argument
    add("--sample", action="store_true", help="draw actions as in training, not the most likely ones")
    add("--against", metavar="WHO", help="the other agents: random, a step of this run, a run or a model")
    add("--video", type=Path, metavar="FILE", help="also record one episode, as .gif or .mp4")
    add("--side-by-side", action="store_true", help="the video shows an early, a middle and the best model")
    add("--compare", action="store_true", help="also play the checkpoint; exit status 1 if the two differ")
    add("--time-scale", type=float, metavar="X", help="for a game; default: 1, which is real time")
    return parser


def _score_lines(who: str, scores: dict[str, Any]) -> list[str]:
    interval = scores["confidence_interval"]
    lines = [
        f"{who}: mean return {scores['episode_return']:.5g}"
        + (" (95% interval {:.5g} to {:.5g})".format(*interval) if interval else "")
        + f" over {scores['episodes']:,} episodes of {scores['episode_length']:.4g} steps."
    ]
    return lines + [f"  {key} {value:.4g}" for key, value in scores.items() if key.startswith("env/")]


def _as_text(report: dict[str, Any]) -> str:
    lines = []
    for name, scores in report.get("behaviors", {}).items():
        lines += _score_lines(f"{name}, played by {scores['player']}", scores)
    lines = lines or _score_lines(f"Step {report['step']:,}", report)
    if report["episodes_cut"]:
        lines.append("{episodes_cut:,} of the {episodes:,} episodes were cut short.".format(**report))
    if "wins" in report:
        lines.append("Against {against}: {wins} wins, {draws} draws, {losses} losses.".format(**report))
    if compared := report.get("compare"):
        lines.append(
            f"On the same seeds the model earns {compared['model_return']:.5g}, "
            f"and the checkpoint {compared['checkpoint_return']:.5g}."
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
    from ppo_jax.inference.load import default_policy
    from ppo_jax.utils.console import info
    from ppo_jax.utils.json import json_safe

    policy = default_policy(args.source, args.step, args.behavior)

    from ppo_jax.envs.batched.vector import NotSingle
    from ppo_jax.inference import batched, video
    from ppo_jax.inference.env_config import env_settings
    from ppo_jax.utils import devices

    devices.use_cpu()
    if args.video:
        video.check_name(args.video)
    if args.side_by_side and not (args.video and os.path.isdir(os.path.expanduser(args.source))):
        raise UsageError(
            "--side-by-side records three models of a run. Give a run's directory, and --video FILE."
        )
    settings = env_settings(
        args.source, policy, args.env, [x for x in args.overrides if not x.startswith("eval.params")]
    )
    is_overridden = any(word.startswith("env.kwargs.time_scale=") for word in args.overrides)
    if args.time_scale is not None or (batched.has_time_scale(settings) and not is_overridden):
        settings = batched.at_time_scale(settings, 1.0 if args.time_scale is None else args.time_scale)
    try:
        figures = _play_episode_env(args, policy, settings)
    except NotSingle:
        figures = _play_batched_env(args, policy, settings)
    report = {"step": policy.step, **figures}
    info(json.dumps(json_safe(report)) if args.json else _as_text(report))
    return 1 if args.compare and report["compare"]["first_difference"] else 0


def _play_batched_env(
    args: argparse.Namespace, policy: "OnnxPolicy", settings: "EnvConfig"
) -> dict[str, Any]:
    import onnxruntime

    from ppo_jax.inference import batched, scores
    from ppo_jax.inference.load import default_policy
    from ppo_jax.inference.players import policies_by_behavior

    flags = {"--video": args.video, "--compare": args.compare, "--against": args.against}
    flags["eval.params"] = any(word.startswith("eval.params") for word in args.overrides)
    if unusable := [flag for flag, value in flags.items() if value]:
        raise UsageError(
            f"{unusable[0]} needs a single env, and this one is batched. Leave it out, or give --env."
        )
    seed = 1 if args.seed is None else args.seed
    onnxruntime.set_seed(seed)  # a model is seeded as it loads
    step = policy.step if os.path.isdir(os.path.expanduser(args.source)) else None
    policies = policies_by_behavior(args.source, default_policy(args.source, step, args.behavior))
    with contextlib.closing(batched.open_batched_env(settings, seed)) as env:
        player = batched.BatchedPlayer(env, policies, seed)
        figures = scores.score_batched(player, policy.metadata["behavior"], args.episodes, args.sample)
    return figures | {"seed": seed} | ({"time_scale": env.time_scale} if env.time_scale else {})


def _play_episode_env(
    args: argparse.Namespace, policy: "OnnxPolicy", settings: "EnvConfig"
) -> dict[str, Any]:
    import onnxruntime

    from ppo_jax.inference import scores, video
    from ppo_jax.inference.actors import Players
    from ppo_jax.inference.env_config import eval_params
    from ppo_jax.inference.envs import EpisodeEnv, open_episode_env
    from ppo_jax.inference.load import default_policy
    from ppo_jax.inference.players import has_random_player, model_players
    from ppo_jax.run.directory import RunDirectory

    is_run = os.path.isdir(os.path.expanduser(args.source))
    in_training = RunDirectory.open(args.source).config().eval if is_run else None
    sampled = eval_params(in_training, args.env, args.overrides)

    def seed_for(env: EpisodeEnv) -> int:
        return scores.default_seed(env, args.episodes, in_training) if args.seed is None else args.seed

    def make_players(env: EpisodeEnv) -> Players:
        """Returns players that draw the same random numbers each time. A model is seeded as it loads."""
        onnxruntime.set_seed(seed_for(env))
        step = policy.step if is_run else None
        model = default_policy(args.source, step, args.behavior) if args.sample else policy
        return model_players(env, args.source, model, seed_for(env), args.against)

    video_envs = contextlib.ExitStack()

    def open_one_env() -> EpisodeEnv:
        env = open_episode_env(settings, render=bool(args.video), eval_params=sampled)
        return video_envs.enter_context(contextlib.closing(env))

    def side_by_side(seed: int) -> list[video.Take]:
        takes, behavior = [], policy.metadata["behavior"]
        for stage, step in video.early_middle_best(RunDirectory.open(args.source), behavior).items():
            env, model = open_one_env(), default_policy(args.source, step, behavior)
            players = model_players(env, args.source, model, seed, args.against)
            takes.append(video.Take(env, players, f"{stage}: step {step:,}"))
        return takes

    extras: dict[str, Any] = {"eval_params": sampled} if sampled else {}
    max_envs = args.episodes
    if args.compare or args.video:
        with video_envs:
            env = open_one_env()
            seed, players = seed_for(env), make_players(env)
            if args.sample or has_random_player(players):
                max_envs = 1  # side by side, the episodes would get other random actions than here
            if args.compare:
                from ppo_jax.inference.compare import checkpoint_of, compare

                checkpoint = checkpoint_of(args.source, policy)
                extras["compare"] = compare(
                    env, policy, lambda: make_players(env), checkpoint, args.episodes, seed
                )
            if args.video:
                takes = side_by_side(seed) if args.side_by_side else [video.Take(env, players)]
                dt = video.seconds_per_step(env, policy)
                video.record(takes, dt, args.video.expanduser(), seed, args.sample)
                extras["video"] = str(args.video)
    with contextlib.closing(open_episode_env(settings, max_envs, eval_params=sampled)) as env:
        extras["seed"] = seed = seed_for(env)
        figures = scores.score(env, make_players(env), args.episodes, seed, args.sample)
    if "wins" in figures:
        extras["against"] = args.against or "random"
    return figures | extras


if __name__ == "__main__":
    sys.exit(main())

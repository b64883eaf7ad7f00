"""`python -m ppo_jax.evaluate`: scores the ONNX model of a run, or a model file."""

import argparse
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_jax.cli import common


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("evaluate", "Play episodes with the ONNX model, and print the mean return.")
    common.add_model_arguments(parser, episodes=100)
    add = parser.add_argument
    add("--sample", action="store_true", help="draw actions as in training, not the most likely ones")
    add("--against", metavar="WHO", help="the other agents: random, a step of this run, a run or a model")
    add("--video", type=Path, metavar="FILE", help="also record one episode, as .gif or .mp4")
    add("--compare", action="store_true", help="also play the checkpoint; exit status 1 if the two differ")
    return parser


def _lines(who: str, own: dict[str, Any]) -> list[str]:
    interval = own["confidence_interval"]
    lines = [
        f"{who}: mean return {own['episode_return']:.5g}"
        + (" (95% interval {:.5g} to {:.5g})".format(*interval) if interval else "")
        + f" over {own['episodes']:,} episodes of {own['episode_length']:.4g} steps."
    ]
    return lines + [f"  {key} {value:.4g}" for key, value in own.items() if key.startswith("env/")]


def _text(report: dict[str, Any]) -> str:
    step = f"Step {report['step']:,}"
    lines = [
        line
        for name, own in report.get("behaviors", {}).items()
        for line in _lines(f"{name}, played by {own['player']}", own)
    ]
    lines = lines or _lines(step, report)
    if "wins" in report:
        lines.append("Against {against}: {wins} wins, {draws} draws, {losses} losses.".format(**report))
    if compared := report.get("compare"):
        lines.append(
            f"On the same seeds the model earns {compared['model_return']:.5g}, "
            f"and the checkpoint {compared['checkpoint_return']:.5g}."
        )
        if first := compared["first_difference"]:
            lines.append("The model first differs at step {step} of seed {seed}: {cause}.".format(**first))
        else:
            lines.append(f"They agree at every step, to within {compared['largest_error']:.1g}.")
    if "video" in report:
        lines.append(f"Wrote {report['video']}")
    return "\n".join(lines)


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)

    import onnxruntime

    from ppo_jax.inference.load import first_policy
    from ppo_jax.run.logs import strict
    from ppo_jax.utils.console import info

    onnxruntime.set_seed(args.seed)
    policy = first_policy(args.source, args.step, args.behavior)

    from ppo_jax.inference import episodes, video
    from ppo_jax.inference.env_config import env_settings
    from ppo_jax.utils import devices

    devices.use_cpu()
    if args.video:
        video.check_name(args.video)
    settings = env_settings(args.source, policy, args.env, args.overrides)
    extras: dict[str, Any] = {}
    with episodes.open_env(policy, settings, pictures=bool(args.video)) as env:
        actor = functools.partial(episodes.actor_for, env, args.source, policy, args.against, args.seed)
        if args.compare:
            from ppo_jax.inference import compare

            checkpoint = compare.checkpoint_of(args.source, policy)
            extras["compare"] = compare.compare(env, policy, actor, checkpoint, args.episodes, args.seed)
        if args.video:
            dt = episodes.seconds_per_step(policy, env)
            video.record(env, actor(), dt, args.video.expanduser(), args.seed, args.sample)
            extras["video"] = str(args.video)
        if (cast := actor()) is policy:
            played = episodes.play(policy, settings, args.episodes, args.seed, args.sample)
        else:
            by_behavior, leads = episodes.play_cast(env, cast, args.episodes, args.seed, args.sample)
            played = by_behavior[cast.focus]
            extras["behaviors"] = {
                name: {"player": cast.label(name), **strict(episodes.described(own))}
                for name, own in by_behavior.items()
            }
            if cast.rival:
                outcomes = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
                extras |= {"against": args.against or "random"} | {
                    k: int(x.sum()) for k, x in outcomes.items()
                }
    report = {"step": policy.step, **episodes.described(played), **extras}
    info(json.dumps(strict(report)) if args.json else _text(report))
    return 1 if args.compare and report["compare"]["first_difference"] else 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m ppo_jax.evaluate`: scores the ONNX model of a run, or a model file."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_jax import cli


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("evaluate", "Play episodes with the ONNX model, and print the mean return.")
    cli.add_model_arguments(parser, episodes=100)
    add = parser.add_argument
    add("--sample", action="store_true", help="draw actions as in training, not the most likely ones")
    add("--video", type=Path, metavar="FILE", help="also record one episode, as .gif or .mp4")
    add("--compare", action="store_true", help="also play the checkpoint; exit status 1 if the two differ")
    return parser


def _text(report: dict[str, Any]) -> str:
    interval = report["confidence_interval"]
    lines = [
        f"Step {report['step']:,}: mean return {report['episode_return']:.5g}"
        + (" (95% interval {:.5g} to {:.5g})".format(*interval) if interval else "")
        + f" over {report['episodes']:,} episodes of {report['episode_length']:.4g} steps."
    ]
    lines += [f"  {key} {value:.4g}" for key, value in report.items() if key.startswith("env/")]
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


@cli.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)

    import onnxruntime

    from ppo_jax.loading import load_policy
    from ppo_jax.run.logs import strict
    from ppo_jax.run.progress import say

    onnxruntime.set_seed(args.seed)
    policy = load_policy(args.source, args.step, args.behavior)

    from ppo_jax import devices
    from ppo_jax.play import episodes, video
    from ppo_jax.play.settings import env_settings

    devices.use_cpu()
    if args.video:
        video.check_name(args.video)
    settings = env_settings(args.source, policy, args.env, args.overrides)
    extras: dict[str, Any] = {}
    if args.compare:
        from ppo_jax.play import compare

        checkpoint = compare.checkpoint_of(args.source, policy)
        with episodes.open_env(policy, settings) as env:
            extras["compare"] = compare.compare(env, policy, checkpoint, args.episodes, args.seed)
    if args.video:
        with episodes.open_env(policy, settings, pictures=True) as env:
            video.record(env, policy, args.video.expanduser(), args.seed, args.sample)
        extras["video"] = str(args.video)
    played = episodes.play(policy, settings, args.episodes, args.seed, args.sample)
    summary, margin = played.summary(), episodes.margin(played.returns)
    mean = summary["episode_return"]
    interval = [mean - margin, mean + margin] if margin is not None and margin < float("inf") else None
    report = {"step": policy.step, **summary, "confidence_interval": interval, **extras}
    say(json.dumps(strict(report)) if args.json else _text(report))
    return 1 if args.compare and report["compare"]["first_difference"] else 0


if __name__ == "__main__":
    sys.exit(main())

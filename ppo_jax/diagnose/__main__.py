"""The `diagnose` command, which says why a model acts differently than in training."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.cli import common
from ppo_jax.errors import UsageError
from ppo_jax.export.variant import Variant


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(
        "diagnose",
        "Compare an env, or observations recorded from your program, with the model's training.",
        epilog="Exit status: 0 if nothing was found, 1 if a cause was, 2 for bad input.",
    )
    parser.add_argument(
        "--observations", type=Path, metavar="FILE", help="in order of time, as .csv, .jsonl or .npz"
    )
    parser.add_argument(
        "--columns", metavar="LIST", help="a CSV file's features in the model's order, as in x,y,speed or 2-4"
    )
    common.add_model_arguments(parser, episodes=20)
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if args.columns is not None and not args.observations:
        raise UsageError("--columns chooses among the columns of a recording. Give --observations too.")

    import onnxruntime

    from ppo_jax.diagnose.observations import observation_causes, observed_inputs
    from ppo_jax.diagnose.readers import read_recording
    from ppo_jax.diagnose.training import training_statistics
    from ppo_jax.inference.load import load_policy
    from ppo_jax.utils.console import info, warn
    from ppo_jax.utils.json import json_safe

    onnxruntime.set_seed(args.seed)
    policy = load_policy(args.source, args.step, args.behavior)
    variant = Variant.from_metadata(policy.metadata)
    if variant.lean and args.observations:
        raise UsageError(
            f"{args.source} is lean, so it has no statistics of training to compare the observations with. "
            "Give its run, or a model exported without --lean."
        )
    if variant.is_rounded:
        warn(
            f"This model has {variant.weights} weights, and diagnose cannot tell whether they are a cause. "
            "`export --weights` reports what they cost."
        )
    findings, returns, lines = [], None, []
    if args.observations:
        recording = read_recording(args.observations.expanduser(), observed_inputs(policy), args.columns)
        findings += observation_causes(policy, recording, training_statistics(args.source, policy))
        lines.append(f"Compared {len(next(iter(recording.values()))):,} observations with those of training.")
    if args.env or args.overrides or not args.observations:
        from ppo_jax.diagnose.env import env_causes
        from ppo_jax.inference.env_config import env_settings
        from ppo_jax.utils import devices

        devices.use_cpu()
        settings = env_settings(args.source, policy, args.env, args.overrides)
        env_findings, returns = env_causes(args.source, policy, settings, args.episodes, args.seed)
        findings += env_findings
        sampled = f", {returns['sampled']:.5g} sampled" if "sampled" in returns else ""
        lines.append(f"Mean return: {returns['most_likely']:.5g} with the most likely actions{sampled}.")
        if "real_time" in returns:
            lines.append(f"At time scale 1, the most likely actions earn {returns['real_time']:.5g}.")
    if args.json:
        report = {"step": policy.step, "findings": [finding._asdict() for finding in findings]}
        info(json.dumps(report | {"returns": returns and json_safe(returns)}))
    else:
        lines += [f"- {finding.text}" for finding in findings] or ["No cause was found."]
        info("\n".join(lines))
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m ppo_jax.evaluate`: scores the ONNX model of a run, or a model file."""

import argparse
import json
import sys
from collections.abc import Sequence

from ppo_jax import cli
from ppo_jax.errors import UsageError

MAX_EPISODES = 100_000


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("evaluate", "Play episodes with the ONNX model, and print the mean return.")
    add = parser.add_argument
    add("source", metavar="RUN_OR_ONNX", help="a run directory or an .onnx file")
    add("--episodes", type=cli.whole_number, default=100, metavar="N", help="default: %(default)s")
    add("--seed", type=cli.whole_number, default=1, metavar="S", help="default: %(default)s")
    add("--sample", action="store_true", help="draw actions as in training, not the most likely ones")
    add("--step", metavar="N|latest|best", help="for a run; default: latest")
    add("--env", metavar="ID", help="play in this env, and not the one of training")
    add("--json", action="store_true", help="print one JSON object")
    return parser


@cli.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if not 1 <= args.episodes <= MAX_EPISODES:
        raise UsageError(f"--episodes is {args.episodes}. Give a number from 1 to {MAX_EPISODES:,}.")
    if not 0 <= args.seed < 2**32:
        raise UsageError(f"--seed is {args.seed}. Give a number from 0 to {2**32 - 1}.")

    import onnxruntime

    from ppo_jax import devices, playing
    from ppo_jax.loading import load_policy
    from ppo_jax.run.logs import strict
    from ppo_jax.run.progress import say

    devices.use_cpu()
    onnxruntime.set_seed(args.seed)
    policy = load_policy(args.source, args.step)
    env = playing.env_settings(args.source, policy, args.env)
    summary = playing.play(policy, env, args.episodes, args.seed, args.sample).summary()
    if args.json:
        say(json.dumps(strict({"step": policy.step, **summary})))
    else:
        say(
            f"Step {policy.step:,}: mean return {summary['episode_return']:.5g} "
            f"(std {summary['episode_return_std']:.3g}) over {args.episodes:,} episodes "
            f"of {summary['episode_length']:.4g} steps."
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`ppo-jax sweep` trains a grid or a random sample of settings at once, and ranks them."""

import functools
import sys
from collections.abc import Sequence

from ppo_jax.cli import common, training


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    parser = training.parser("sweep", "Train a grid or a random sample of settings at once, and rank them.")
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="KEY=VALUES",
        help="'ppo.gamma=[0.9,0.99]' for a grid, 'ppo.learning_rate={log_uniform: [1e-4,1e-2]}' for samples",
    )
    parser.add_argument(
        "--samples", type=common.number_from(1, 1024), metavar="N", help="draws from the samplers"
    )
    parser.set_defaults(seeds=3)
    args = parser.parse_intermixed_args(argv)
    seconds = training.countdown(args)

    from ppo_jax.sweeps import command

    load = functools.partial(training.config, args)
    return training.exit_status(command.run(args, load, args.vary, args.samples, seconds))


if __name__ == "__main__":
    sys.exit(common.as_process(main))

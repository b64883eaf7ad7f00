"""`ppo-jax plot` draws learning curves to a PNG or SVG file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.cli import common
from ppo_jax.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ppo-jax plot",
        description="Draw one line per run, across all its restarts. "
        "Runs that differ only in their seed become a mean with a band.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="curves.png",
        metavar="FILE",
        help="a .png or .svg file (default: %(default)s)",
    )
    parser.add_argument(
        "--x", choices=["steps", "time"], default="steps", help="env steps (default) or training time"
    )
    parser.add_argument(
        "--metric",
        default="episode_return",
        metavar="KEY",
        help="a key of metrics.jsonl or eval.jsonl (default: %(default)s)",
    )
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    output = args.output.expanduser()
    kind = output.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise UsageError(f"cannot draw to {output}. Give -o a name that ends in .png or .svg.")

    # Imported late, so that --help answers at once.
    from ppo_jax.loggers.curves import read_curves
    from ppo_jax.loggers.plots import picture
    from ppo_jax.utils.console import info

    by_time = args.x == "time"
    content = picture(read_curves(args.runs, args.metric, by_time), args.metric, by_time, kind)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}. Give -o another file.") from None
    info(f"Wrote {output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

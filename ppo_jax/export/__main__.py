"""This module is the `export` command, which writes a checkpoint's verified ONNX model. It needs no env."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_jax.cli import common
from ppo_jax.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("export", "Make a checkpoint's ONNX model, and verify it in onnxruntime.")
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory, one checkpoint's, or the URL of a mirror")
    add("--step", default="latest", metavar="N|latest|best", help="default: latest")
    add("--behavior", metavar="NAME", help="for a run with several")
    add("--profile", choices=["default", "unity"], default="default", help="unity: for ML-Agents")
    add("-o", "--output", metavar="FILE", help="default: RUN/exports/<behavior>/[unity/]step-<step>.onnx")
    return parser


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from ppo_jax.run.mirror.download import is_mirror, local_copy

    if is_mirror(args.run) and not args.output:
        raise UsageError("A mirror is only read. Give -o a file for the model.")
    with local_copy(args.run) as (path, _):
        return _export(Path(path).expanduser(), args)


def _export(source: Path, args: argparse.Namespace) -> int:
    from ppo_jax.inference.load import behavior_of
    from ppo_jax.run import directory

    if source.parent.name == "checkpoints" and not directory.is_run(source):
        source, args.step = source.parent.parent, source.name
    run = directory.RunDirectory.open(source)
    checkpoint, behavior = run.checkpoint(args.step), behavior_of(run, args.behavior)
    output = Path(args.output).expanduser() if args.output else None
    if output and output.suffix.lower() != ".onnx":
        raise UsageError(f"{output} is not a model's name. Give -o a file that ends in .onnx.")

    from ppo_jax.export.directory import model_path
    from ppo_jax.export.exporter import OnnxExporter
    from ppo_jax.run import checkpoints
    from ppo_jax.utils import devices
    from ppo_jax.utils.console import info

    devices.use_cpu()
    output = output or model_path(run, behavior, checkpoint.step, args.profile)
    arrays = checkpoints.read(checkpoint)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        parity_error = OnnxExporter.from_checkpoint(checkpoint, behavior).publish(
            checkpoint, arrays, output, args.profile
        )
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Give -o another file.") from None
    info(f"Wrote {output}: step {checkpoint.step:,}, within {parity_error:.1g} of the policy.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

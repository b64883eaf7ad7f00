"""Takes the steps again that led to a run's last reported fault, in this process."""

import contextlib
import sys
from collections.abc import Sequence

from ppo_jax.cli import common
from ppo_jax.errors import UsageError

_MAX_BYTES = 2**30


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser(
        "replay", str(__doc__), epilog="Exit status: 1 if the fault came again, and else 0."
    )
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument(
        "--env", metavar="ID", help="for an env that was passed in Python, such as file.py:make"
    )
    args = parser.parse_args(argv)

    from ppo_jax.envs.faults import FILE, Fault
    from ppo_jax.envs.opener import ForTraining, open_env
    from ppo_jax.envs.replay import replay
    from ppo_jax.run.changes import with_settings
    from ppo_jax.run.directory import RunDirectory
    from ppo_jax.spaces import BehaviorSpec
    from ppo_jax.utils.console import info
    from ppo_jax.utils.npz import read_npz

    run = RunDirectory.open(args.run)
    if not (path := run.path / FILE).exists():
        raise UsageError(f"{run.path} has no {FILE}, so training has saved no fault of its env.")
    arrays = read_npz(path, _MAX_BYTES, "It is not a run's own.")
    if not {"start_step", "cause"} <= arrays.keys():
        raise UsageError(f"{path} is not a fault that training has saved.")
    start_step, fault = int(arrays.pop("start_step")), Fault.from_arrays(arrays)
    info(f"In training, {fault.cause.rstrip()}\n")
    if not fault.replay:
        raise UsageError("That fault came too long after the env's reset for its steps to be kept.")
    config = with_settings(run.config(), {"env": {"workers": 0, **({"id": args.env} if args.env else {})}})
    if not config.env.id:
        raise UsageError("The run's env was passed in Python. Say where it is, as in --env file.py:make.")
    behaviors = {name: BehaviorSpec.from_json(spec) for name, spec in run.record.behaviors.items()}
    purpose = ForTraining(config, step=start_step, behaviors=behaviors if start_step else {})
    with contextlib.closing(open_env(config.env, purpose)) as env:
        again = replay(env, config, fault.replay)
    if again:
        info(f"Now, {again.rstrip()}")
    else:
        info("It did not come again. The env has been mended, or depends on more than its seed and actions.")
    return 1 if again else 0


if __name__ == "__main__":
    sys.exit(main())

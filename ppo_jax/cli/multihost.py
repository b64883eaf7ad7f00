"""Connects the processes of a run on several hosts. It contacts nothing unless a flag asks."""

import argparse
import re

from ppo_jax.cli import common
from ppo_jax.errors import TrainingError, UsageError

HEARTBEAT_SECONDS = 30  # of silence, after which a process counts as dead and the others exit
_JOIN_SECONDS = 300
_HOW_TO_LAUNCH = {
    "slurm": "Put srun before the command, also inside an sbatch script",
    "tpu": "Run the command on every worker of a TPU VM",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Run the same command in each process.").add_argument
    add("--coordinator", metavar="HOST:PORT", help="process 0's address, with a free port")
    add("--processes", type=common.number_from(1, 65536), metavar="N")
    add("--process-id", type=common.number_from(0, 65535), metavar="I", help="from 0 to N - 1")
    add("--launcher", choices=list(_HOW_TO_LAUNCH), help="take those three from the launcher")


def is_asked_for(args: argparse.Namespace) -> bool:
    return any(x is not None for x in (args.coordinator, args.processes, args.process_id, args.launcher))


def connect(args: argparse.Namespace) -> None:
    if not is_asked_for(args):
        return
    address, count, process_id = flags = args.coordinator, args.processes, args.process_id
    if not args.launcher and None in flags:
        raise UsageError("Give all of --coordinator, --processes and --process-id, or else --launcher.")
    if address is not None and not (
        re.fullmatch(r"\S+:\d{1,5}", address) and 0 < int(address.split(":")[-1]) < 2**16
    ):
        raise UsageError(f"--coordinator is {address}. Give process 0's host and a port, as in node1:7777.")
    if None not in (count, process_id) and process_id >= count:
        raise UsageError(
            f"--process-id is {process_id}. With {count} processes, it runs from 0 to {count - 1}."
        )

    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    is_loopback = bool(address) and address.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            address,
            count,
            process_id,
            # jax tells the kinds of TPU launcher apart by itself.
            cluster_detection_method={None: "deactivate", "slurm": "slurm", "tpu": None}[args.launcher],
            initialization_timeout=_JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=address if is_loopback else None,
        )
    except (KeyError, ValueError) as error:
        if not args.launcher:
            raise UsageError(f"The processes cannot connect: {error}") from None
        raise UsageError(
            f"--launcher {args.launcher} found no launcher ({error}). {_HOW_TO_LAUNCH[args.launcher]}, "
            "or give --coordinator, --processes and --process-id."
        ) from None
    except RuntimeError as error:
        raise TrainingError(f"The processes could not connect: {error}") from None

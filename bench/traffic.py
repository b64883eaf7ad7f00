"""The bytes that cross devices in an iteration, read from the compiled program, and an estimate of scaling.

    python -m bench.traffic [--speed 50e6]

It compiles for four virtual CPU devices, and runs nothing. The estimate is for a ring all-reduce that
overlaps with no other work, where each device keeps the workload's envs.
"""

import argparse
import math
import re
from dataclasses import replace

from bench import common
from bench.workloads import WORKLOADS

DEVICES = 4
# Assumed: the seconds of one all-reduce of nothing, and a device's bytes a second.
LINKS = {8: (20e-6, 100e9), 64: (100e-6, 12.5e9)}

_COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def collectives(hlo: str) -> tuple[int, int]:
    """How many one iteration runs, and their bytes. The loop over iterations has no known count."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))

    def within(name: str) -> tuple[int, int]:
        count = size = 0
        for line in bodies[name].splitlines():
            if found := re.search(_COLLECTIVE, line):
                count += 1
                for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", found[1]):
                    size += int(bits or 8) // 8 * math.prod(int(side) for side in shape.split(",") if side)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", line):
                inner = [int(trips[1] if trips else 1) * x for x in within(called)]
                count, size = count + inner[0], size + inner[1]
        return count, size

    return within(re.findall(r"^ENTRY (%[\w.-]+)", hlo, re.MULTILINE)[0])


def compiled_text(name: str) -> str:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)

    import ppo_jax as pj
    from ppo_jax.envs.opener import ForTraining, open_env
    from ppo_jax.training.build import build_training, make_program
    from ppo_jax.training.plan import RunPlan
    from ppo_jax.training.programs.jax_env import JaxEnvProgram

    work = replace(WORKLOADS[name], envs=DEVICES * WORKLOADS[name].envs)
    config = pj.Config(**work.settings(), total_steps=100 * work.batch, eval={"enabled": False})
    program = make_program(build_training(open_env(config.env, ForTraining(config)), RunPlan(config)))
    assert isinstance(program, JaxEnvProgram)
    program.compile_jobs(needs_init=False)
    return program.lowered["advance"].compile().as_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--speed", type=float, default=50e6, help="env steps a second of one accelerator on `standard`"
    )
    speed, rows = parser.parse_args().speed, []
    for name in ("standard", "large", "wide"):
        work, (count, size) = WORKLOADS[name], collectives(common.in_fresh_process(compiled_text, name))
        seconds = work.batch / speed * work.flops_per_step() / WORKLOADS["standard"].flops_per_step()
        waits = {n: count * latency + 2 * (n - 1) / n * size / rate for n, (latency, rate) in LINKS.items()}
        estimates = [f"{n * seconds / (seconds + wait):.1f} x" for n, wait in waits.items()]
        rows.append([f"`{name}`", count, f"{size:,}", f"{1000 * seconds:.0f} ms", *estimates])
    header = ["workload", "all-reduces", "bytes", "assumed iteration", *(f"estimate for {n}" for n in LINKS)]
    print(common.table(header, rows))


if __name__ == "__main__":
    main()

"""How time and memory grow at ten times the envs, and at ten times the steps.

python -m bench.scaling
"""

import contextlib
import io
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import common
from bench.workloads import WORKLOADS, Workload


def train(work: Workload, iterations: int) -> dict[str, Any]:
    import ppo_jax as pj

    config = pj.Config(**work.settings(), total_steps=iterations * work.batch, eval={"enabled": False})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        pj.Trainer(None, config, folder).run()
        return json.loads(Path(folder, "run.json").read_bytes())["last_start"] | common.peak_memory()


def main() -> None:
    machine = common.machine()
    name, iterations = ("cpu", 10) if machine["device"].startswith("cpu") else ("standard", 400)
    base = WORKLOADS[name]
    cases = {
        f"`{name}`": (base, iterations),
        "10 times the envs": (replace(base, envs=10 * base.envs), iterations),
        "10 times the steps": (base, 10 * iterations),
    }
    results = {label: common.in_fresh_process(train, *case) for label, case in cases.items()}
    rows = [
        [
            label,
            f"{cases[label][0].envs:,}",
            f"{r['steps']:,}",
            f"{r['train_seconds']:.1f} s",
            f"{r['steps'] / r['train_seconds'] / 1000:,.0f}k",
            f"{r['device_mib'] or r['host_mib']:,} MiB",
        ]
        for label, r in results.items()
    ]
    print(common.table(["", "envs", "steps", "training time", "steps/s", "peak memory"], rows))
    common.write_json(common.RESULTS / "scaling.json", {"machine": machine, "cases": results})


if __name__ == "__main__":
    main()

"""Measures the peak memory and the time of the commands that read logs, on a thousand rows and on a million.

python -m bench.long_logs
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALLOWED_MB = 300
_VIEWER = "import sys; from ppo_jax.watch.models import ModelIndex; ModelIndex(sys.argv[1], None).curve()"


def _measure(*words: object) -> tuple[float, float]:
    """Returns the megabytes and the seconds that one Python process takes."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed.")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), time.monotonic() - began


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        first = Path(folder, "first")
        train = ["-m", "ppo_jax.train", "cartpole", "--run-dir"]
        _measure(*train, first, "--stop-at-step", 1_000_000)
        row = json.loads((first / "metrics.jsonl").read_text().splitlines()[-1])
        results: dict[str, list[tuple[float, float]]] = {}
        for rows in (1000, 1_000_000):
            run = shutil.copytree(first, Path(folder, str(rows)))
            with (run / "metrics.jsonl").open("w") as log:
                log.writelines(json.dumps(row | {"step": i * 10**6 // rows}) + "\n" for i in range(rows))
            commands: dict[str, list[object]] = {
                "status": ["-m", "ppo_jax.status", run],
                "plot": ["-m", "ppo_jax.plot", run, "-o", run / "curve.png"],
                "the viewer's curve": ["-c", _VIEWER, run],
                "resume": [*train, run, "--stop-at-step", 1_100_000],
            }
            for name, words in commands.items():
                results.setdefault(name, []).append(_measure(*words))
    for name, (short, long) in results.items():
        print(f"{name:20}{short[0]:6.0f} MB {short[1]:5.1f} s  ->{long[0]:6.0f} MB {long[1]:5.1f} s")
    return int(any(long[0] - short[0] > ALLOWED_MB for short, long in results.values()))


if __name__ == "__main__":
    sys.exit(main())

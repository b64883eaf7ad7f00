"""Every speed benchmark in turn, on whichever device jax finds. It prints the tables of docs/speed.md.

python -m bench.speed
"""

import subprocess
import sys

if __name__ == "__main__":
    names = ("throughput", "scaling", "stall", "equivalence")
    sys.exit(max([subprocess.run([sys.executable, "-m", f"bench.{name}"]).returncode for name in names]))

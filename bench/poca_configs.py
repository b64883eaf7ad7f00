"""Whether ML-Agents' example configs for POCA convert with nothing dropped.

python -m bench.poca_configs PATH_OF_A_CLONE_OF_ML_AGENTS
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import ppo_jax as pj
from bench import common
from ppo_jax.config.yaml import read_yaml
from ppo_jax.importers.ml_agents.convert import convert


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    paths = sorted(parser.parse_args().clone.glob("config/poca/*.yaml"))
    if not paths:
        parser.error("That folder has no config/poca/*.yaml.")
    rows, is_whole = [], True
    for path in paths:
        written: Any = read_yaml(path.read_bytes())[0]
        imported = convert(written)
        config = pj.Config(**imported.settings)
        rows.append(
            [path.name, config.ppo.critic, bool(config.self_play), " ".join(imported.notes) or "none"]
        )
        is_whole &= config.ppo.critic == "group" and not imported.notes
    print(common.table(["Config", "ppo.critic", "Self-play", "Notes"], rows))
    return int(not is_whole)


if __name__ == "__main__":
    sys.exit(main())

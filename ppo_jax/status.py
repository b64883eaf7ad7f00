"""`ppo-jax status` shows a run's progress and what a rerun would do. It changes nothing."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from ppo_jax.cli import common


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("status", "Show a run's progress, its checkpoints, and what a rerun would do.")
    parser.add_argument("run", metavar="RUN", help="a run directory, or the URL of its mirror")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _format_report(report: dict[str, Any]) -> str:
    from ppo_jax.run.scoring import Score

    share = min(report["step"] / report["total_steps"], 1)
    lines = [
        f"{report['run_dir']}: {report['env']}, {report['status']}",
        f"  step      {report['step']:,} of {report['total_steps']:,} ({share:.0%})",
        f"  restarts  {report['restarts']}",
        f"  device    {report['device']}",
    ]
    mean_note = ", as the mean of the behaviors'" * (len(report["behaviors"]) > 1)
    if report["episode_return"] is not None:
        lines.append(f"  return    {report['episode_return']:.5g} in training{mean_note}")
    if (objective := report["score"]) != {"metric": "episode_return", "minimize": False}:
        lines.append(
            f"  score     {objective['metric']}, {'lower' if objective['minimize'] else 'higher'} is better"
        )
    for entry in report["checkpoints"]:
        if entry["test"] and entry["marks"]:
            test = Score(**entry["test"])
            actions = "sampled actions" if test.sampled else "the most likely actions"
            lines.append(f"  {entry['marks'][-1]:<10}{test}, with {actions}")
    if count := report["env_faults"]:
        lines.append(f"  faults    {count:,} episode{'s' * (count > 1)} ended in a fault of the env")
    if report["lesson"] is not None:
        lines.append(f"  lesson    {report['lesson']}")
    if mirror := report["mirror"]:
        state = (
            "complete"
            if mirror["complete"]
            else "following"
            if report["status"] == "running"
            else "NOT complete"
        )
        age = (
            f", last written {mirror['seconds_since_update']:,} s ago"
            if "seconds_since_update" in mirror
            else ""
        )
        lines.append(f"  mirror    {mirror['url']}: {state}{age}")
    if report["error"]:
        lines.append(f"  error     {report['error']}")
    if report["checkpoints"]:
        lines += ["", f"  {'checkpoint':>14}  {'score':>10}  {'':12}  model"]
    for entry in report["checkpoints"]:
        score = "-" if entry["score"] is None else f"{entry['score']:.5g}"
        models = ", ".join(entry["models"]) or "none yet"
        lines.append(f"  {entry['step']:>14}  {score:>10}  {', '.join(entry['marks']):12}  {models}")
    return "\n".join([*lines, "", f"A rerun would {report['rerun']}."])


@common.command
def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)

    from ppo_jax.run.directory import RunDirectory
    from ppo_jax.run.mirror.download import local_copy
    from ppo_jax.run.overview import overview
    from ppo_jax.utils.console import info

    with local_copy(args.run) as (path, manifest):
        report = overview(RunDirectory.open(path), manifest) | ({"run_dir": args.run} if manifest else {})
    info(json.dumps(report) if args.json else _format_report(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())

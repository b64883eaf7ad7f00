"""Makes the README's picture: trains the forager, and photographs the viewer in headless Chromium.

python -m bench.picture [-o docs/viewer.png] [--dark] [--width 1100]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from bench.viewer import address_of, running
from ppo_jax.run.directory import RunDirectory

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def photograph(run: Path, output: Path, dark: bool, width: int) -> None:
    """An early model beside the best, some way into an episode."""
    with running("watch", run, "--port", 0) as viewer, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(
            viewport={"width": width, "height": 700}, color_scheme="dark" if dark else "light"
        )
        expect.set_options(timeout=60_000)
        page.goto(address_of(viewer))
        page.select_option("#model", str(list(RunDirectory.open(run).history("agent"))[5]))
        expect(page.locator(".which")).to_be_hidden()
        page.select_option("#beside", "best")
        page.select_option("#speed", "16")
        expect(page.locator(".tally").first).to_contain_text("of 2 episodes")
        page.select_option("#speed", "1")
        expect(page.locator(".seat")).to_have_count(2)
        page.wait_for_timeout(6000)
        page.screenshot(path=output, full_page=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/viewer.png"))
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "forager")
        settings = [
            "envs/forager.yaml",
            "total_steps=1e6",
        ]
        subprocess.run(
            [sys.executable, "-m", "ppo_jax.train", *settings, "--run-dir", os.fspath(run)], check=True
        )
        photograph(run, args.output, args.dark, args.width)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()

"""Programs that were written against the last release keep working."""

from pathlib import Path

from tests.compatibility.surface import in_manual, surface


def test_every_public_name_signature_flag_setting_and_route_is_kept():
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} >= {"name", "position", "flag", "setting", "route"}
    assert sorted(released - surface()) == []


def test_only_what_the_manual_names_is_frozen():
    named = {"route GET /api/state", "flag train --run-dir", "setting ppo.gamma", "position Trainer(env) 0"}
    assert in_manual(named | {"route GET /app.js", "attribute Trainer.unheard_of"}) == named

"""Programs that were written against the last release keep working."""

from pathlib import Path

from tests.compatibility.surface import surface


def test_every_public_name_signature_flag_setting_and_route_is_kept():
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} >= {"name", "position", "flag", "setting", "route"}
    assert sorted(released - surface()) == []

"""Loads trained models and plays episodes with them.

`episodes.EpisodeRunner` is the one loop. It steps a `HostEnv` with an `actors.Actor` for each behavior.
"""

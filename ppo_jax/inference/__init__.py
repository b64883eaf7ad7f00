"""This package loads trained models and plays episodes with them.

`episodes.EpisodeRunner` is the one loop. It steps an `envs.EpisodeEnv` with an `actors.Actor` for each
behavior.
"""

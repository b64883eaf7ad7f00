"""Knows a run's task by its content, so that a run can tell when that has changed.

`Task` is what a run stores. `examiner` makes one, from the user's `code`, the `contents` of files and a
`trial` of the env, and `compare` compares two. `paths` says which files count.
"""

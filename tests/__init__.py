"""The tests. This file keeps the package `tests` that Pgx installs from taking their place."""

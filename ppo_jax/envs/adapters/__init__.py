"""Moves the data of each kind of env into and out of a `HostEnv`'s buffers. Only `envs/` imports these."""

"""Holds the compiled programs that the training loop drives, one for each kind of env."""

"""Seeds and sweeps as the command line offers them: their members, and their ranking."""

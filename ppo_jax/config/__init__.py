"""Settings: their schema, reading them from YAML, and filling in what was left unset."""

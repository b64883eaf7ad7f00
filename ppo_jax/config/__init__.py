"""Defines the settings, reads them from YAML, and fills in those that were left unset."""

"""This package holds what the commands share: arguments, error handling and exit statuses."""

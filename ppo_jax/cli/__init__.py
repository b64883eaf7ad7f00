"""What the commands share: arguments, error handling and exit statuses."""

"""An exported model in an env: what evaluate, diagnose and watch share."""

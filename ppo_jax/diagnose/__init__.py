"""Why a model acts differently somewhere else than in training."""

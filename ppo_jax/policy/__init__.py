"""What acts: networks, action distributions and the observation normalizer."""

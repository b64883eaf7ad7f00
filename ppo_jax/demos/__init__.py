"""This package records, reads and writes demonstrations for imitation learning."""

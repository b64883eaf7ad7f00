"""The parts of the trainer: what a run will be, its compiled program, and the host loop."""

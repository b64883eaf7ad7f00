"""Records, reads and writes demonstrations for imitation learning."""

"""The live viewer. It runs in a process of its own, on the CPU, and only reads the run."""

"""Runs training: builds a program for some runs, drives it, and saves what it gives.

Start at `runner.py`. A `RunPlan` says where a run starts, a `Run` holds its directory, and a `TrainProgram`
computes.
"""

"""This package runs training: it builds a program for some runs, drives it, and saves what it gives.

Start at `runner.py`.
"""

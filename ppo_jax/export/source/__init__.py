"""Turns an ONNX model into source code that needs no runtime: a C header, or a script for Godot.

translate.py runs each node's rule from operators.py, on the lazy tensors of tensors.py. That gives loops over
flat arrays (program.py), to which layout.py assigns memory. c.py and gdscript.py print them. publish.py
verifies the printed file, which runners.py runs.
"""

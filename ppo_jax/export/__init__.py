"""Turns a checkpoint into a verified ONNX model.

Start at exporter.py, which makes one model. directory.py does so for every checkpoint of a run, in a thread.
source/ turns a model into a C header or GDScript.
"""

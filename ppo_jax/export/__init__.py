"""This package turns a checkpoint into a verified ONNX model.

Start at model.py, which makes one model. exporter.py does so for every checkpoint of a run, in a thread.
"""

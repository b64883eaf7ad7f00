"""Keeps a copy of a run at an fsspec URL, from which another machine can continue it.

`store` knows the layout there, `upload` follows a live run, and `download` brings a run back. `lineage` says
whether one of the two may replace the other, and `journal` which files may be deleted.
"""

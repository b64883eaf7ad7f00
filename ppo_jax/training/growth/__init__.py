"""Carries a policy over to a task that has grown, so that it starts by acting as it did.

Start at `policies.py`. `matching.py` finds where each old input and output lies in the new spaces, and
`weights.py` moves the weights there. `algo/warm_up.py` keeps the first updates from undoing that.
"""

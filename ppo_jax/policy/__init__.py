"""This package holds the policy: preprocessing, networks and action distributions.

Start at policy.py. An observation passes through preprocessing.py, networks.py (with encoders.py and
recurrent.py), distributions.py and actions.py. Flax module and parameter names are checkpoint keys.
"""

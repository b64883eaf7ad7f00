"""The policy: preprocessing, networks and action distributions.

Start at policy.py. An observation passes through preprocessing.py (with entities.py and frame_stack.py),
networks.py (with encoders.py, attention.py and recurrent.py) or user_network.py, distributions.py and
actions.py. Flax module and parameter names are checkpoint keys.
"""

"""Adds reward signals to the env's reward, for training alone.

`signal` holds their interface, `mixer` the hook that trains and adds them, and each other module one signal.
"""

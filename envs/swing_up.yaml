# docs/reuse.md trains a teacher and a student in this env.
env:
  id: swing_up.py:SwingUp

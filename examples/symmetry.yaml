# The pendulum's mirror image has the same cosine, and the opposite sine, speed and torque.
env: {id: Pendulum-v1}
total_steps: 5e5
losses:
  symmetry.py:Symmetry: {weight: 0.5, obs_signs: [1, -1, -1], action_signs: [-1]}

# Needs the gymnax extra.
total_steps: 9994240  # the last whole iteration before ten million
env: {id: "gymnax:Breakout-MinAtar"}

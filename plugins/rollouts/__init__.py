"""The rollouts kind: trains a chat model by policy gradient on scored trajectories."""

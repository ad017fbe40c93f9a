"""The prompts of a rollouts job with `sample`. `headrace.rounds.sampling` draws and rewards the replies."""

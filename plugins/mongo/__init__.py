"""The source for MongoDB: a plain collection, or the queue of rollouts that AgentRL's samplers write."""

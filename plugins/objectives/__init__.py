"""The built-in objectives. Each declares its settings, and creates a learner from another plugin folder."""

"""The base class of all settings, and the engine's own job keys."""

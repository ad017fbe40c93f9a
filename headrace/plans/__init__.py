"""Plans, which are pure functions from (manifest, seed, step) to samples, and the loader that follows one."""

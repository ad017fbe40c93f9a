"""Plans: pure functions from (manifest, seed, step) to samples."""

"""Support for a store in an object store: URLs, retries, locks, atomic folders and a local cache."""

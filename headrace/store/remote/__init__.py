"""What a store needs where it is no folder: addresses, leases, whole folders and a local cache."""

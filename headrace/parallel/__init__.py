"""Parallel work: the `mpire` pool, Ray, threads, ranks and FSDP."""

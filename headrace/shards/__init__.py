"""The data that steps pass on: parts, shards, groups of shards, their packing, and the counts of records."""

from headrace.shards.shard import Shard

__all__ = ["Shard"]

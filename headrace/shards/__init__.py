"""The data between the steps: parts, shards, groups, packing and the account of records."""

from headrace.shards.shard import Shard

__all__ = ["Shard"]

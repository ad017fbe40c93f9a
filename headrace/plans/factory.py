"""Chooses between the packed and the bucketed plan."""

from headrace.manifest import Manifest
from headrace.plans.bucketed import BucketedPlan
from headrace.plans.packed import PackedPlan
from headrace.plans.plan import Plan, PlanOptions
from headrace.store import Store


def create_plan(store: Store, manifest: Manifest, options: PlanOptions) -> Plan:
    """Create the plan for one split of a manifest. Held-out samples are never bucketed."""
    if manifest.bucketed and options.split == "train":
        return BucketedPlan(store, manifest, options)
    return PackedPlan(store, manifest, options)

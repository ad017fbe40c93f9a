"""Picks the plan for a manifest."""

from headrace.manifest import Manifest
from headrace.plans.bucketed import BucketedPlan
from headrace.plans.packed import PackedPlan
from headrace.plans.plan import Order, Plan
from headrace.store import Store


def plan_of(store: Store, manifest: Manifest, order: Order) -> Plan:
    return (BucketedPlan if manifest.bucketed and order.split == "train" else PackedPlan)(
        store, manifest, order
    )

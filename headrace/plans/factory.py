"""Picks the plan for a manifest."""

from headrace.manifest import Manifest
from headrace.plans.bucketed import BucketedPlan
from headrace.plans.packed import PackedPlan
from headrace.plans.plan import Plan, PlanOptions
from headrace.store import Store


def create_plan(store: Store, manifest: Manifest, order: PlanOptions) -> Plan:
    return (BucketedPlan if manifest.bucketed and order.split == "train" else PackedPlan)(
        store, manifest, order
    )

"""The limits that a source's `expect` sets, which fail a job before training."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from headrace.errors import JobError
from headrace.manifest import drops_path, read_manifest
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


def check_expectations(workspace: Workspace, manifest: StorePath) -> None:
    """Raise `JobError` if a manifest's source has more drops or fewer records than its `expect` allows."""
    expectations = {source.name: source.expect for source in workspace.job.sources}
    for entry in read_manifest(manifest)[1].sources:
        if entry.name not in expectations:
            continue
        expect, account = expectations[entry.name], entry.account
        usable = account.kept + account.held_out
        dropped = account.read - usable
        if expect.max_dropped is not None and dropped > expect.max_dropped * account.read:
            main_reason = max(account.dropped, key=account.dropped.__getitem__)
            raise JobError(
                f"{entry.name}: {dropped:,} of {account.read:,} records ({dropped / account.read:.1%}) are "
                f"dropped, more than `expect.max_dropped: {expect.max_dropped:g}` allows. Most go as "
                f"'{main_reason}'. {drops_path(manifest)} lists them."
            )
        if expect.min_records is not None and usable < expect.min_records:
            raise JobError(
                f"{entry.name} has {usable:,} usable records, fewer than `expect.min_records: "
                f"{expect.min_records}` asks. Check what writes it, or lower the limit."
            )


def check_freshness(workspace: Workspace, last_new: Mapping[str, datetime]) -> None:
    """Raise `JobError` if a source is stale. `last_new` says when each last had a new record, by its name."""
    for source in workspace.job.sources:
        limit, since = source.expect.max_stale_days, last_new.get(source.name)
        if limit and since and (days := (datetime.now(UTC) - since) / timedelta(days=1)) > limit:
            raise JobError(
                f"{source.name}: no new record has come for {days:.1f} days, since {since:%Y-%m-%d %H:%M} "
                f"UTC, and `expect.max_stale_days` is {limit:g}. Check what writes it, or raise the limit."
            )

"""What a flow returns, and `--json` prints."""

from collections.abc import Sequence
from typing import Any

from headrace import accounts
from headrace.groups import Group
from headrace.manifest import Manifest, drops_file, read_manifest
from headrace.steps.select import Prepared

Report = dict[str, Any]


def preparation_report(prepared: Prepared) -> Report:
    manifest = read_manifest(prepared.manifest)[1]
    parts = sum(len(source.shards) for source in manifest.sources)
    account = accounts.total(source.account for source in manifest.sources)
    return {
        "manifest": str(prepared.manifest),
        **_figures(manifest, account, manifest.groups("train")),
        "parts": {"built": prepared.built, "reused": parts - prepared.built},
        "drops": str(drops_file(prepared.manifest)),
        "sources": {
            source.name: _figures(manifest, source.account, source.train) for source in manifest.sources
        },
    }


def _figures(manifest: Manifest, account: accounts.Account, train: Sequence[Group]) -> Report:
    tokens = sum(group.tokens for group in train)
    rows = sum(group.rows if manifest.shuffle else group.ordered_rows for group in train)
    return {
        "records": {name: getattr(account, name) for name in ("read", "kept", "held_out", "dropped")},
        "samples": sum(group.samples for group in train),
        "tokens": tokens,
        "trained_tokens": sum(group.targets for group in train),
        "fill": tokens / (rows * manifest.capacity) if rows else None,
        "notes": account.notes,
    }

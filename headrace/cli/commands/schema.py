"""`headrace schema`: the JSON Schema of job files. `headrace.cli.schema` builds it."""

import json

from headrace.cli.flags import AsJson, Stdout


def schema(*, as_json: AsJson = False, stdout: Stdout) -> None:
    """Print the schema, with the keys of all installed plugins. It is JSON with or without `--json`."""
    from headrace.cli.schema.json_schema import build_job_schema

    print(json.dumps(build_job_schema(), indent=1), file=stdout)

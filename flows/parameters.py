"""The types of the flows' parameters, with the titles and descriptions that Prefect's UI shows."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

JobFile = Annotated[
    str, Field(title="Job file", description="The path of the job's YAML file, on the worker.")
]
StoreFolder = Annotated[
    str | None, Field(title="Store", description="A folder or URL. Default: .headrace beside the job file.")
]
Overrides = Annotated[
    Sequence[str],
    Field(
        title="Overrides", description="Keys to change for this run, such as train.lr=1e-4. Never a password."
    ),
]
Workers = Annotated[
    int | None, Field(title="Workers", description="Processes for preparation. Default: one a core.")
]
Promote = Annotated[
    bool, Field(title="Promote", description="If off, the model is trained and scored, but not made current.")
]
CarriedFiles = Annotated[
    str | None,
    Field(title="Files", description="The copy of the job's files, for a worker that lacks the job file."),
]
FallbackBlock = Annotated[
    str | None,
    Field(title="Notify", description="The block to tell if the job file cannot be read, as TYPE/NAME."),
]

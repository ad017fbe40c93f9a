# The work pools. One that exists already is left as it is, so it may be of another type.
- {name: cpu, type: process, description: Downloads and prepares data for Headrace.}
- {name: gpu, type: process, description: Trains and scores models for Headrace.}

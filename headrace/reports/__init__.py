"""Says what a model has learnt from: the report of a run, and the trace of a step or record."""

"""What commands tell the user: their results, a run's HTML report, and the trace of a step or a record."""

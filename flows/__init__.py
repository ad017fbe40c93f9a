"""The flows. `order` says what runs when, without Prefect; `pipeline` makes Prefect flows of that."""

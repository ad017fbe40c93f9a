"""Deduplication and decontamination: finds records that repeat other records, or overlap with test data."""

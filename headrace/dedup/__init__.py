"""Finds the records to leave out for what other records hold: duplicates, and overlap with test data."""

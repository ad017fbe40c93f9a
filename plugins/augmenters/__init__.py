"""Augmenters: each turns a record into the records that replace it."""

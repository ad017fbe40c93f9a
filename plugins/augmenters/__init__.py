"""The built-in augmenters. Each turns a record into the records that replace it."""

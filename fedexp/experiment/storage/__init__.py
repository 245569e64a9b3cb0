"""Run directories, run records, and their format migrations."""

"""Parsing of table files into typed columns."""

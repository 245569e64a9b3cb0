"""Splits a program into stages at its communication, and analyzes the result."""

"""Execution of blocks on worker threads, and the merge of their results."""

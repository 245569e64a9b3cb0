"""Aggregators, which combine the clients' updates, and attacks on them."""

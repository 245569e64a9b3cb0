"""File discovery, archives, downloads, memory maps and the cache."""

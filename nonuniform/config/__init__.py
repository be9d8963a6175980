"""The config sections that every job has, and their loader."""

"""Keeping finished subsets on disk, under a key for their run."""

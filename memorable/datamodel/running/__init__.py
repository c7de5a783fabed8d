"""Retraining on subsets: what is trained, where, and in which order."""

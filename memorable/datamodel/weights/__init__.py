"""Estimating the weights from retrained outputs, and checking them on held-out subsets."""

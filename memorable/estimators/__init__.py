"""The estimators: thin scikit-learn faces over a ``Trainer`` and its ``Fit``."""

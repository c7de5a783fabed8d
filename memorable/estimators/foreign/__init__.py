"""Other libraries' fitted models, as estimators of this package."""

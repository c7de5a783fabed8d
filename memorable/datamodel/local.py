"""Where pickles of version 1 look for the datamodel, and then for the other names of that time."""

import memorable.models  # noqa: F401
from memorable.datamodel.estimator import LocalDatamodel

__all__ = ["LocalDatamodel"]

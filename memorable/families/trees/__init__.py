"""Other libraries' tree ensembles: what each row does to their leaves, with the splits fixed."""

from memorable.families.trees.ensemble import Ensemble, Rowset
from memorable.families.trees.readers import is_ensemble, obstacle, read_ensemble

__all__ = ["Ensemble", "Rowset", "is_ensemble", "obstacle", "read_ensemble"]

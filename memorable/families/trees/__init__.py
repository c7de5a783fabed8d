"""Other libraries' tree ensembles: what each row does to their leaves, with the splits fixed."""

from memorable.families.trees.ensemble import Ensemble, Rowset
from memorable.families.trees.readers import is_ensemble, read_ensemble
from memorable.families.trees.settings import obstacle, remembered

__all__ = ["Ensemble", "Rowset", "is_ensemble", "obstacle", "read_ensemble", "remembered"]

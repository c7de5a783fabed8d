"""Write the fixtures of the current state version: ``python -m tests.stored.make``.

Run it in the environment of ``.ci/check-lowest``. Files from older libraries open under newer ones,
and not always the other way round.
"""

import warnings

import joblib
import numpy as np

from memorable.codec import VERSION
from tests.stored.cases import FOLDER, fitted, numbers

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = FOLDER / f"v{VERSION}"
    folder.mkdir()  # never write a released version again
    for name, case in fitted().items():
        joblib.dump(case, folder / f"{name}.joblib", compress=9)
        np.savez_compressed(folder / f"{name}.npz", **numbers(*case))

"""Leave-one-out corrects the kernel that a softmax ELBO chooses."""

import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

from memorable import MemorableGP
from memorable.families.gp import tuning


@pytest.mark.filterwarnings("ignore:The inducing points are far")
def test_the_corrected_kernel_predicts_held_out_digits_better(monkeypatch):
    X, y = load_digits(n_class=4, return_X_y=True)

    def held_out_loss():
        model = MemorableGP(n_inducing=96).fit(X[::3], y[::3])
        return log_loss(y[1::3], model.predict_proba(X[1::3]))

    corrected = held_out_loss()
    monkeypatch.setattr(tuning, "corrected", lambda learned, *_: learned.kernel)
    assert corrected < 0.8 * held_out_loss()

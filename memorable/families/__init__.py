"""Each kind of model, as a ``Trainer`` and a ``Fit``. None of them knows of an estimator."""

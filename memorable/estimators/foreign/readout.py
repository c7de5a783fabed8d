"""Latent outputs from an estimator that only has scikit-learn's methods."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit, softmax
from sklearn.base import is_classifier

from memorable.codec import stored
from memorable.devices import Array
from memorable.families.net.randomness import undisturbed
from memorable.rows import own_copy
from memorable.samples import as_arrays

# Trees and neighbours give probabilities of exactly 0, whose margin is infinite.
_HIGHEST_FLOOR, _LOWEST_FLOOR = 1e-3, 1e-16


@undisturbed()
def ask(model: Any, method: str, X: Any) -> Array:
    """Call a method of another library's model, which may write to its rows or draw numbers."""
    rows = as_arrays(X) if hasattr(model, "initialize") else own_copy(X)  # skorch
    return np.asarray(getattr(model, method)(rows))


@stored("foreign.readout")
@dataclass(frozen=True)
class Readout:
    """One rule, chosen from the full model, that reads every retrained one."""

    method: str
    classes: Array | None = None
    #: The logarithm of what a probability of 0 counts as.
    log_floor: float = 0.0

    @classmethod
    def of(cls, fitted: Any, tables: list[Any], *, multi_label: bool = False) -> "Readout":
        """Prefer logits, which keep their precision where probabilities round to 0 or 1."""
        if not is_classifier(fitted):
            return cls("predict")
        offered = [x for x in ("decision_function", "predict_proba") if hasattr(fitted, x)]
        if multi_label:
            return LabelsReadout([*offered, "predict"][0], None, np.log(_HIGHEST_FLOOR))
        classes = np.asarray(fitted.classes_)
        if not offered:
            return cls("predict", classes, np.log(_HIGHEST_FLOOR))
        decision = cls("decision_function", classes)
        if not hasattr(fitted, "predict_proba"):
            shapes = [v for k, v in fitted.get_params().items() if k.endswith("function_shape")]
            if len(classes) > 2 and "ovo" in shapes:
                raise ValueError("Margins need one score per class: decision_function_shape='ovr'.")
            return decision
        p = np.concatenate([ask(fitted, "predict_proba", X) for X in tables])
        if hasattr(fitted, "decision_function"):
            logits = decision(fitted, tables)
            implied = softmax(np.c_[0 * logits, logits] if len(classes) == 2 else logits, axis=1)
            if implied.shape == p.shape and np.allclose(implied, p, rtol=0, atol=1e-6):
                return decision
        floor = np.clip(float(p[p > 0].min()), _LOWEST_FLOOR, _HIGHEST_FLOOR)
        method = "predict_log_proba" if hasattr(fitted, "predict_log_proba") else "predict_proba"
        return cls(method, classes, float(np.log(floor)))

    def __call__(self, model: Any, tables: list[Any]) -> Array:
        """``(rows, C)``, with one column for two classes."""
        if self.classes is not None and not np.array_equal(model.classes_, self.classes):
            raise ValueError(f"The model learned only the classes {list(model.classes_)}.")
        labels = self.method == "predict" and self.classes is not None
        with np.errstate(divide="ignore"):
            parts = [ask(model, self.method, X) for X in tables]
            values = np.concatenate([part.reshape(len(part), -1) for part in parts])
            values = (values == self.classes if labels else values).astype(np.float64)
            if labels or self.method == "predict_proba":
                values = np.log(values)
        if labels or self.method.endswith("proba"):
            values[np.isneginf(values)] = self.log_floor
            if values.shape[1] == 2:
                return np.diff(values)
        return np.asarray(values)


@stored("foreign.labels_readout")
@dataclass(frozen=True)
class LabelsReadout(Readout):
    """A logit for each label of a multi-label classifier."""

    def __call__(self, model: Any, tables: list[Any]) -> Array:
        values = np.concatenate([self._by_label(model, X) for X in tables], dtype=np.float64)
        if self.method == "decision_function":
            return values
        floor = np.exp(self.log_floor)
        return np.asarray(logit(values.clip(floor, 1 - floor)))

    @undisturbed()
    def _by_label(self, model: Any, X: Any) -> Array:
        found = getattr(model, self.method)(own_copy(X))
        if not isinstance(found, list):
            return np.asarray(found)
        # A table for each label, which has one column if a subset holds only 0 or only 1.
        return np.stack([p @ seen for p, seen in zip(found, model.classes_, strict=True)], 1)

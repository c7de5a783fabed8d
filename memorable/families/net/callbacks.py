"""Keeping a refit's callbacks away from the files and logs of the user's own run."""

import copy
from pathlib import Path
from typing import Any

# The modules of skorch's loggers, and the classes of XGBoost's that write.
_WRITERS = ("skorch.callbacks.logging", "TrainingCheckPoint", "EvaluationMonitor")


def kept_apart(settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """``callbacks`` and ``callbacks__*`` without loggers, and with checkpoints sent to a folder.

    A checkpoint cannot be dropped, as training may end by loading its best weights.
    """
    given = settings.get("callbacks")
    if not isinstance(given, list | tuple):
        return settings
    named = [x if isinstance(x, tuple) else (type(x).__name__, x) for x in copy.deepcopy(given)]
    dropped = tuple(f"callbacks__{name}" for name, each in named if _only_writes(each))
    for _, each in named:
        _redirect(getattr(each, "checkpoint", each), folder)
    found = {key: x for key, x in settings.items() if not key.startswith(dropped)}
    for key in found:
        found[key] = _in_folder(key.rpartition("__")[2], found[key], folder)
    pairs = zip(given, named, strict=True)
    kept = [
        pair if isinstance(x, tuple) else pair[1] for x, pair in pairs if not _only_writes(pair[1])
    ]
    return found | {"callbacks": kept}


def _only_writes(callback: Any) -> bool:
    kinds = (callback if isinstance(callback, type) else type(callback)).__mro__
    writes = any(kind.__module__ in _WRITERS or kind.__name__ in _WRITERS for kind in kinds)
    return writes and all(kind.__name__ != "EpochTimer" for kind in kinds)


def _redirect(callback: Any, folder: str) -> None:
    for name, value in list(getattr(callback, "__dict__", {}).items()):
        if name == "dirname" or name.startswith("f_"):
            setattr(callback, name, _in_folder(name, value, folder))


def _in_folder(name: str, value: Any, folder: str) -> Any:
    if name == "dirname":
        return folder
    if not name.startswith("f_") or value is None:
        return value
    return Path(value).name if isinstance(value, str | Path) else name

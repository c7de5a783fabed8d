"""``from_torch``."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from memorable.devices import resolve_device
from memorable.estimators.torch_model import TorchModel
from memorable.families.gradients.attribution import Attribution, Plan
from memorable.families.gradients.batches import as_samples
from memorable.families.gradients.places import sketch_size_for, stores_for
from memorable.families.gradients.precision import without_autocast
from memorable.families.gradients.trial import set_up
from memorable.families.net.randomness import draw_seed, undisturbed
from memorable.memory import explaining_shortage
from memorable.validation import check_flag, check_number


@explaining_shortage("from_torch", "Lower memory, or choose fewer parameters.")
@undisturbed()
@without_autocast()
def from_torch(
    module: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    measure: Callable[[Any, Any], torch.Tensor] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    parameters: str | Sequence[str] | None = None,
    retrain: Callable[[Any, int], nn.Module] | None = None,
    store: str | os.PathLike[str] | None = None,
    device: str | torch.device = "auto",
    random_state: Any = None,
    memory: float = 1e9,
    sketch_size: int | str = "auto",
    verbose: bool = True,
) -> TorchModel:
    """Ask about the training rows of any torch model, with any loss.

    It takes each row's gradient once, and keeps a sketch of it. Queries then need no pass over the
    rows. Read more in the :doc:`guide </guide/torch>`.

    Parameters
    ----------
    module : torch.nn.Module or list of them
        A trained module, which is never trained or changed. The effects of several, such as
        checkpoints or seeds, are averaged. They are not copied, so do not train them further.
    data : Dataset, DataLoader, list of rows, dict of columns or tuple of arrays
        The training rows. A Hugging Face dataset is a Dataset. A DataLoader gives only its dataset
        and its collation, so positions are those in the dataset.
    loss : callable, default=None
        ``loss(module, batch)`` returns ``(rows,)``, or ``(rows, tokens)``, which is summed. By
        default it is a Hugging Face model's own loss, or the cross-entropy on ``(x, y)``. Padding
        and labels of -100 then count for nothing.
    measure : callable, default=None
        ``measure(module, batch)`` returns ``(queries,)``: what the effects are on. By default it is
        a classifier's margin, ``log p / (1 - p)`` of the query's label, or else minus the loss.
    collate_fn : callable, default=None
        Makes a batch of a list of rows. By default they are stacked.
    parameters : str or list of str, default=None
        The weights to use: parts of their names, or patterns such as ``"*.mlp.*"``. By default,
        those that require a gradient, less any under 5% of them that would need a backward pass
        for each row, as the scales of normalisations do.
    retrain : callable, default=None
        ``retrain(rows, seed)`` is your own training on the rows at those positions. It returns a
        new module. :class:`~memorable.LocalDatamodel` needs it.
    store : path, default=None
        A folder for the sketches. A later call on the same weights, rows and loss takes up what is
        there, finished or not. It holds no copy of the model or the data, and several can share it.
    device : str or torch.device, default="auto"
        Where gradients are taken; ``"auto"`` takes the module's GPU, or else CUDA if there is one.
    random_state : int, RandomState or None, default=None
        Decides the sketch. ``None`` is 0, so that a store can be used again.
    memory : float, default=1e9
        About the most bytes for each of a batch, the layers' axes, the queries in hand and the
        sketches. Without a ``store``, larger sketches go to a temporary folder.
    sketch_size : int or "auto", default="auto"
        The values that are kept of a row's gradient, at two bytes each. ``"auto"`` takes from
        16,384 to 524,288, the more the costlier the model is, and fewer past 8 GB in all.
    verbose : bool, default=True
        Show a progress bar once the work has taken two seconds.

    Returns
    -------
    model : :class:`~memorable.estimators.torch_model.TorchModel`
        It has ``influence``, ``most_influential``, ``token_influence`` and ``self_influence_``.

    See Also
    --------
    MemorableNet : Also trains a network, and gives its leverage and leave-one-out predictions.

    Examples
    --------
    >>> import torch
    >>> from sklearn.datasets import load_iris
    >>> from memorable import from_torch
    >>> X, y = map(torch.tensor, load_iris(return_X_y=True))
    >>> y[7] = 2  # a wrong label
    >>> module = torch.nn.Linear(4, 3, dtype=X.dtype)
    >>> optimizer = torch.optim.Adam(module.parameters(), 0.1)
    >>> for _ in range(300):
    ...     optimizer.zero_grad()
    ...     torch.nn.functional.cross_entropy(module(X), y).backward()
    ...     _ = optimizer.step()
    >>> model = from_torch(module, (X, y))
    >>> model.self_influence_.argmax().item()
    7
    >>> model.most_influential((X[:2], y[:2]), 1, order="harmful")[0].tolist()
    [[7], [7]]
    """
    modules = [module] if isinstance(module, nn.Module) else module
    listed = isinstance(modules, Sequence) and len(modules) > 0
    if not (listed and all(isinstance(each, nn.Module) for each in modules)):
        raise ValueError(
            f"module must be a torch.nn.Module or a list of them; got {type(module).__name__}. "
            "Load a checkpoint into a module first."
        )
    functions = {"loss": loss, "measure": measure, "collate_fn": collate_fn, "retrain": retrain}
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function; got {function!r}.")
        if isinstance(function, nn.Module) and hasattr(function, "reduction"):
            raise ValueError(
                f"{name} is called with the module and a batch. Pass {name}=lambda module, batch: "
                "criterion(module(batch[0]), batch[1]), with reduction='none'."
            )
    check_number("memory", memory, at_least=1e6)
    check_number("sketch_size", sketch_size, at_least=1, integer=True, also=["auto"])
    check_flag("verbose", verbose)
    seed = 0 if random_state is None else draw_seed(random_state)

    gpus = (each.device for each in modules[0].parameters() if each.is_cuda)
    device = next(gpus, device) if device == "auto" else device
    rows = as_samples(data, collate_fn, "data")
    first = set_up(modules[0], rows, loss, measure, parameters, resolve_device(device), memory)
    setups = [first.of(each) for each in modules]
    size = sketch_size_for(first, len(rows)) if isinstance(sketch_size, str) else sketch_size
    plan = Plan.of(rows, size, memory, seed)
    stores = stores_for(setups, plan, store)
    parts = [
        Attribution(setup, plan, place).complete(verbose=verbose)
        for setup, place in zip(setups, stores, strict=True)
    ]
    return TorchModel(parts, retrain, verbose)

"""How a retrained network is read for a datamodel's guide."""

from xxhash import xxh32_intdigest

from memorable.devices import Array, to_tensor
from memorable.families.net.inputs import has_room_for, padded_by_batch
from memorable.families.net.laplace import MANY_CLASSES
from memorable.families.net.loop import augmented
from memorable.families.net.network import Network, own_dtype
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.families.net.recipe import Recipe
from memorable.families.net.whitened import Whitened, needs_whitening
from memorable.fit import Data
from memorable.fit.site_effects import View
from memorable.likelihoods.directions import leading_roots
from memorable.memory import chunks
from memorable.posterior.kronecker import signs
from memorable.rows import Rows
from memorable.samples import Loaded, concatenated

# The directions of each row that may become sites, where there are many classes.
_MANY_DIRECTIONS = 8
# ``View.shares``. The middle one was best on MLPs, and on two CNNs.
_SHARES, _WHITENED_SHARES = (0, 1 / 12, 1 / 4), (1 / 9, 1 / 3, 1)
# The most products for a solve: about a second of a core.
_MOST_WORK = 4e10


def view_of(network: Network, recipe: Recipe, data: Data, weight: Array) -> View:
    """The network that ``recipe`` trained at these row weights."""
    seed, likelihood = xxh32_intdigest(weight.tobytes()), recipe.likelihood
    rows, target = (
        _as_trained(network, recipe, data.X, seed),
        to_tensor(data.target, network.device),
    )
    latent, deep = network.latent(rows), needs_whitening(network)
    basis = None
    if likelihood.competing and deep:  # each direction is a costly backward pass
        mixture = signs((len(latent), 1, network.n_latent), network.device, seed)
        basis, curvature = leading_roots(latent, target, 2, mixture)
    elif likelihood.competing and network.n_latent > MANY_CLASSES:
        basis, curvature = leading_roots(latent, target, _MANY_DIRECTIONS)
    else:
        curvature = likelihood.curvature(latent, target)
    jacobians = Whitened.at(network, rows, latent, target, likelihood) if deep else network
    # A guide should cost about as much as the training that it saves, and no more.
    n_seen = recipe.epochs_to_run * recipe.steps_per_epoch * recipe.batch_size
    work = min(3 * n_seen * network.products, _MOST_WORK)
    shares = _WHITENED_SHARES if deep else _SHARES
    return View(jacobians, rows, latent, curvature, basis, shares, work, sized=not deep)


def _as_trained(network: Network, recipe: Recipe, X: Rows, seed: int) -> Rows:
    """The rows after one draw of ``augment``. The mean over models is then over its draws too."""
    if recipe.augment is None or padded_by_batch(X) or not has_room_for(X, network.device):
        return X
    with PrivateRandom(seed, NOISE, network.device):
        parts = [
            augmented(recipe.augment, network.inputs(X[part], own_dtype(network.module)))
            for part in chunks(X.shape[0], 1, recipe.batch_size)
        ]
    return Loaded(concatenated(parts))

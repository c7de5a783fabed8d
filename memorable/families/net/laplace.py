"""The Laplace approximation around trained weights: which Hessian, and which prior."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from memorable.codec import stored
from memorable.devices import to_numpy, to_tensor
from memorable.families.net.network import Layout, Network
from memorable.families.net.treatment import last_layer
from memorable.families.net.whitened import Whitened, needs_whitening, pulled
from memorable.fit import Data, Linearization, NarrowLinearization
from memorable.likelihoods import Likelihood
from memorable.likelihoods.directions import leading_roots, mixed_roots
from memorable.memory import fits_in_memory, require_memory, require_room_for_blocks
from memorable.modules import State
from memorable.posterior import gauss_newton, kronecker, sites
from memorable.posterior.base import Posterior
from memorable.posterior.diagonalized import Diagonalized
from memorable.posterior.formulas import removal_gain
from memorable.posterior.jacobians import JacobianMap
from memorable.rows import Rows

HESSIANS = ("auto", "exact", "sites", "kron", "last_layer", "diag")

# "auto" is exact up to this many multiplications, two or three seconds on a laptop.
_EXACT_WORK = 1e11
# Past that it takes sites, up to so many rows times outputs: a few seconds more.
_SITES_OUTPUTS = 60_000
# The last layer is exact up to this many weights, or rows times outputs, and Kronecker past it.
_EXACT_HEAD = 8192
# The products that the variances of all the rows may take, which sets the number of sites, up to
# this many.
_SITES_WORK, _MOST_SITES = 2e11, 2048
# Whitened sites are damped by at least this many times the curvature of an average row. One model
# is a noisy witness, so this is more than a datamodel takes for each of several.
_WHITENED_SHARE = 3.0
_PRECISION_RANGE = (1e-6, 1e8)
#: Past this many classes, no row gets a classes x classes block unless the user asks for it.
MANY_CLASSES = 32
# Past so many products in layers that act at several positions, directions count as costly.
_EVERY_DIRECTION_WORK, _COSTLY_DIRECTIONS, _CHEAP_DIRECTIONS = 1e10, 2, 4
# The Kronecker diagonal of a costly network comes from this share of its rows, or this many.
_SAMPLED_SHARE, _FEWEST_SAMPLED = 0.25, 1024


def curvature_root(curvature: Tensor, weight: Tensor, likelihood: Likelihood) -> Tensor:
    """``(n, R, C)`` with ``root' root = s Lambda``, and R its rank."""
    return likelihood.curvature_root(curvature) * weight.sqrt()[:, None, None]


@stored("net.method")
@dataclass(frozen=True)
class Method:
    """A ``hessian`` setting, made concrete for one module and one amount of data."""

    name: str
    #: The parameters that the posterior covers.
    layout: Layout
    exact: bool
    #: The directions of each row's curvature that are kept; ``None`` is all.
    n_directions: int | None = None
    #: What takes its place if training ends near an optimum. Against retraining, small CNNs there
    #: had correlations of 0.88 and 0.76 with the exact Hessian, and 0.74 and 0.69 with sites. Far
    #: from one, they had 0.49 and 0.47 with the exact Hessian, and 0.68 and 0.66 with sites.
    at_rest: "Method | None" = None

    @classmethod
    def choose(cls, name: str, network: Network, data: Data, device: torch.device) -> "Method":
        """Settle ``"auto"``, and refuse before training what would not fit in memory."""
        layout = last_layer(network, data.X) if name == "last_layer" else network.layout
        sizes = {each: network.module.get_parameter(each).numel() for each in layout.names}
        n_weights = sum(sizes.values())
        n_outputs = int(np.count_nonzero(data.weight)) * network.n_latent
        side = min(n_weights, n_outputs)
        needed = 8 * (4 * side**2 + 4 * network.n_latent * n_weights)
        if name == "auto":
            # In function space, only weights that act at one position have a cheap kernel.
            thin = [each for key, count in layout.matrices.items() if count == 1 for each in key]
            formed = n_weights - sum(sizes[each] for each in thin)
            per_pair = n_weights if side == n_weights else side + 2 * (formed + network.width)
            work = len(data.weight) * network.n_latent * side * per_pair
            few = n_outputs <= _SITES_OUTPUTS and network.n_latent <= MANY_CLASSES
            suits = needs_whitening(network) or (not formed and len(layout.matrices) > 1)
            name = "sites" if few and suits else "kron"
            if work <= _EXACT_WORK and fits_in_memory(needed, device):
                best = cls.choose("exact", network, data, device)
                if name != "sites" or _every_site(network, data):
                    return best
                return dataclasses.replace(cls.choose(name, network, data, device), at_rest=best)
        exact = name == "exact" or (name == "last_layer" and side <= _EXACT_HEAD)
        if exact:
            require_memory(
                needed,
                f"The exact Hessian of {n_weights:,} weights and {n_outputs:,} outputs",
                "Use hessian='kron', or freeze some layers.",
                device,
            )
        whole = exact or (name == "sites" and not _whitens(network, data))
        count = None if whole else _directions(network, layout, data)
        if count is None and data.classes is not None:
            require_room_for_blocks(len(data.weight), len(data.classes))
        return cls(name, layout, exact, count)

    def for_evidence(self, network: Network, data: Data) -> "Method":
        """The evidence needs the curvature of the weights themselves, which whitening hides."""
        hides = self.name == "sites" and _whitens(network, data)
        return self.at_rest or (dataclasses.replace(self, name="kron") if hides else self)


def _every_site(network: Network, data: Data) -> bool:
    return len(data.weight) * network.n_latent <= sites.FEWEST_SITES


def _whitens(network: Network, data: Data) -> bool:
    return needs_whitening(network) and not _every_site(network, data)


def _directions(network: Network, layout: Layout, data: Data) -> int | None:
    """Few, where there are many classes or where each direction is a costly backward pass."""
    size = network.n_latent
    if data.classes is None or size < 3:
        return None
    shared = sum(
        positions * network.module.get_parameter(key[0]).numel()
        for key, positions in layout.matrices.items()
        if positions > 1
    )
    if len(data.weight) * size * shared > _EVERY_DIRECTION_WORK:
        return _COSTLY_DIRECTIONS
    return _CHEAP_DIRECTIONS if size > MANY_CLASSES else None


class Laplace:
    """The Gauss-Newton matrix of a trained network, before any prior is added."""

    def __init__(self, network: Network, method: Method, data: Data, likelihood: Likelihood):
        few = method.name == "sites" and _every_site(network, data)
        dtype = network.latent_dtype if method.exact or few else network.dtype
        self.network = network = dataclasses.replace(network, layout=method.layout, dtype=dtype)
        self._X, self._exact, self._likelihood = data.X, method.exact, likelihood
        self._held: Tensor | None = None
        self._pulled: Tensor | None = None
        self._latent = network.latent(data.X)
        target, weight = (to_tensor(each, network.device) for each in (data.target, data.weight))
        self._residual = likelihood.residual(self._latent, target)
        self._basis: Tensor | None = None
        if method.n_directions is None:
            self._curvature = likelihood.curvature(self._latent)
        else:
            self._basis, self._curvature = leading_roots(self._latent, target, method.n_directions)
        if not (self._residual.isfinite().all() and self._curvature.isfinite().all()):
            raise ValueError(
                "The network's outputs overflow on the training rows. Lower lr, or scale X and y."
            )
        costly = method.n_directions == _COSTLY_DIRECTIONS
        if self._basis is None:
            root = curvature_root(self._curvature, weight, likelihood)
        else:
            shape = (
                len(weight),
                1 if costly else kronecker.sketch_size(len(weight)),
                target.shape[1],
            )
            signs = kronecker.signs(shape, network.device)
            root = mixed_roots(self._latent, signs) * weight.sqrt()[:, None, None]
        X, present = data.X, np.flatnonzero(data.weight)
        self._learned: Tensor | slice = slice(None)
        if 0 < len(present) < len(root):
            self._learned = to_tensor(present, root.device, None)
            X, root = X[present], root[self._learned]
        self._spectrum: Callable[[], Tensor]
        self._posterior: Callable[[float], Posterior]
        if method.exact:
            self._factor_exactly(X, root)
        elif method.name == "sites" and _whitens(network, data):
            turned = Whitened.at(network, data.X, self._latent, target, likelihood)
            self._keep_sites(data, sites.Folded(turned), _WHITENED_SHARE)
            self._pulled = pulled(likelihood, self._latent, target)
        elif method.name == "sites":
            self._keep_sites(data, network if few else sites.Folded(network), 0.0)
        else:
            if self._basis is None:
                self._held = self._curvature.new_zeros(()).expand(self._curvature.shape)
            if any(positions > 1 for positions in method.layout.matrices.values()):
                root = kronecker.sketched(root)  # such layers pay in full for every direction
            if costly:
                size = max(_FEWEST_SAMPLED, int(_SAMPLED_SHARE * len(root)))
                X, root = kronecker.sample(X, root, size)
            bases = None if method.name == "diag" else kronecker.eigenbases(network, X, root)
            values = kronecker.diagonal(network, X, root, bases)
            self._spectrum = lambda: torch.cat([each.flatten() for each in values])
            self._posterior = lambda delta: kronecker.Kronecker.of(network, bases, values, delta)

    def _factor_exactly(self, X: Rows, root: Tensor) -> None:
        jacobians = gauss_newton.InFloat64(self.network)
        if len(self.network.weights()) <= root.shape[0] * root.shape[1]:
            gram = gauss_newton.weight_gram(jacobians, X, root)
            self._posterior = lambda delta: gauss_newton.over_weights(
                jacobians, X, gauss_newton.factor(gram, delta)
            )
        else:
            gram = gauss_newton.function_gram(jacobians, X, root)
            self._posterior = lambda delta: gauss_newton.ExactFunctions(
                jacobians, X, root, gauss_newton.factor(gram, delta), delta
            )
        self._spectrum = lambda: torch.linalg.eigvalsh(gram)

    def _keep_sites(self, data: Data, jacobians: JacobianMap, share: float) -> None:
        """The damping is at least this ``share`` of an average row's curvature."""
        (n, size, _), X, basis = self._curvature.shape, data.X, self._basis
        most = sites.affordable(jacobians, X, n * size, _SITES_WORK, self.network.device)
        most = min(most, sites.FEWEST_SITES if share else _MOST_SITES)  # strong damping needs few
        kept = sites.Sites.choose(
            jacobians, X, self._curvature, data.weight, most, 0.0, basis, sized=not share
        )
        weight = to_tensor(np.where(data.weight > 0, data.weight, 1), self.network.device)
        self._held = kept.held(np.arange(n), basis) / weight[:, None, None]
        least = share * kept.per_row(data.weight)
        self._posterior = lambda delta: kept.posterior(X, max(delta, least), sketched=share > 0)
        self._spectrum = lambda: torch.linalg.eigvalsh(kept.gram)

    def best_precision(self, centre: State | None = None) -> float:
        """The delta that maximises the marginal likelihood at these weights.

        There, ``delta |w|^2`` equals the effective number of weights, ``sum e / (e + delta)``.
        """
        spectrum = to_numpy(self._spectrum().double().clamp(min=0))
        away, names = self.network.weights().cpu(), self.network.layout.names
        away = away if centre is None else away - torch.cat([centre[x].flatten() for x in names])
        norm = float(away.square().sum())

        def slope(log_delta: float) -> float:
            delta = math.exp(log_delta)
            return float((spectrum / (spectrum + delta)).sum() - delta * norm)

        low, high = map(math.log, _PRECISION_RANGE)
        if slope(low) <= 0 or slope(high) >= 0:
            return _PRECISION_RANGE[slope(low) > 0]
        return math.exp(brentq(slope, low, high))

    def linearization(self, precision: float) -> Linearization:
        """The fit under this prior. Call it once, and last: it uses up the matrix."""
        posterior, curvature = self._posterior(precision), self._curvature
        if self._basis is not None and isinstance(posterior, Diagonalized):
            parts = (
                self._latent,
                self._residual,
                curvature,
                posterior.variance_along(self._X, self._basis),
            )
            trace = self._likelihood.curvature_diagonal(self._latent).sum(1)
            return NarrowLinearization(
                posterior, *parts, self._held, pulled=self._pulled, basis=self._basis, trace=trace
            )
        variance = posterior.variance(self._X)
        gain = None
        if self._exact and isinstance(posterior, gauss_newton.ExactFunctions):
            gain = removal_gain(variance, torch.zeros_like(variance))  # for rows of weight 0
            gain[self._learned] = posterior.gains(variance[self._learned])
        fit = (self._latent, self._residual, curvature, variance)
        return Linearization(posterior, *fit, self._held, gain, self._pulled)

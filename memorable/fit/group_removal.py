"""Leaving out each group in turn, as a whole."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit.baseline import baseline
from memorable.fit.change import Change, moves_penalty, untrusted
from memorable.fit.fit import Fit, HasEffects, require
from memorable.fit.groups import Groups
from memorable.fit.removal import adds_up
from memorable.fit.with_posterior import RELIABLE_STEP, HasPosterior
from memorable.memory import chunks
from memorable.rows import Rows

# A step that moves none of its group's own latents by this much is trusted without a check.
_PLAINLY_SHORT = 0.3
# That check is a pass over all rows. A group of up to this many is judged as a row is, by length.
_SMALL = 8
# Small groups are solved together, up to this many latents at a time.
_BATCHED_LATENTS = 256
# So many refitted groups are measured under a second seed, and this share of noise is too much.
_RETRIED, _NOISY = 4, 1 / 3


def leave_out(
    fit: Fit, groups: Groups, *, refine: bool, method: str = "latent", every: bool = False
) -> "GroupRemoval":
    """Groups whose step cannot be trusted for ``method`` are refitted, or else named.

    With ``every``, those that have no step at all are refitted in any case.
    """
    present = groups.totals(fit.weight) > 0
    if present.sum() < 2:
        raise ValueError("groups must hold two groups or more whose rows have weight.")
    if not isinstance(fit, HasPosterior):
        few = adds_up(require(fit, HasEffects), groups.totals(fit.weight))
        return GroupRemoval(fit, groups, present if refine else ~few)
    removal, sole = GroupSteps.of(fit, groups), _sole_holders(fit, groups)
    undefined = groups.totals(to_numpy(removal.shift.isnan().any(1))) > 0
    sole &= ~undefined & (not fit.quadratic)
    long = removal.too_long(present & ~undefined & ~sole, method)
    if refine:
        return replace(removal, refitted=undefined | sole | long)
    if every:
        removal, undefined = replace(removal, refitted=undefined), undefined & False
    for chosen, cause in (
        (
            undefined,
            "The other rows do not determine the fit without {}, as when one group holds all "
            "the rows of a category and there is no penalty, so the answer is undefined (NaN).",
        ),
        (
            sole,
            "No row of some class is left without {}, and one Newton step understates that.",
        ),
        (long, "One Newton step is too long to trust for {}."),
    ):
        if chosen.any():
            warnings.warn(
                f"{cause.format(groups.name(chosen))} Pass refine=True to refit for those.",
                UnreliableScoresWarning,
                stacklevel=3,
            )
    return removal


@dataclass(frozen=True)
class GroupRemoval:
    """What leaving out each group does: a real refit, or else the sum of its rows' effects."""

    fit: Fit
    groups: Groups
    #: ``(G,)``: the groups whose answers come from refits.
    refitted: Array

    @property
    def whole(self) -> Fit:
        """The fit with every group, from which the effects are taken."""
        return baseline(self.fit)

    def loo_predict(self, method: str) -> Array:
        """Each training row's prediction without its group."""
        result, X = self._unrefitted_predictions(method), self.fit.rows
        for group, refit in self.refits():
            rows = self.groups.rows(group)
            result[rows] = refit.predict(X[rows], method)
        return result

    def effects(
        self, X: Rows, watch: Callable[[int, Fit], object] = lambda group, refit: None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Runs of g groups, and the latent at ``X`` with each minus without it: ``(m, g, C)``.

        ``watch`` is shown each real refit.
        """
        latent, refits = self.whole.latent(X), self.refits()
        parts = list(chunks(len(self.groups), latent.numel()))
        for run in tqdm(parts, desc="Influence", unit="chunk", delay=5, leave=False):
            effects = self._unrefitted_effects(X, latent, run)
            for place in np.flatnonzero(self.refitted[run]):
                group, refit = next(refits)
                watch(group, refit)
                effects[:, place] = latent - refit.latent(X)
            if not run.start and self.fit.trainer.stochastic:
                self._warn_if_noise(X, effects, np.flatnonzero(self.refitted[run])[:_RETRIED])
            yield run, effects

    def refits(self) -> Iterator[tuple[int, Fit]]:
        """Each group in ``refitted``, with the refit without it."""
        chosen = np.flatnonzero(self.refitted).tolist()
        for group in tqdm(chosen, desc="Refitting", unit="group", delay=2, leave=False):
            yield group, self.fit.without(self.groups.rows(group))

    def _unrefitted_predictions(self, method: str) -> Array:
        return self.whole.predict(self.fit.rows, method)

    def _unrefitted_effects(self, X: Rows, latent: Tensor, run: slice) -> Tensor:
        effects, rows = (
            latent.new_zeros(len(latent), run.stop - run.start, latent.shape[1]),
            self.groups.rows(run),
        )
        if (~self.refitted[run] & (self.groups.totals(self.fit.weight)[run] > 0)).any():
            fit = require(self.fit, HasEffects)
            fit.warn_if_doubtful()
            places = to_tensor(
                np.arange(effects.shape[1]).repeat(self.groups.sizes[run]), CPU, None
            )
            for part in chunks(len(latent), fit.data.target.size // 4):
                effects[part].index_add_(1, places, fit.effects(X[part])[:, rows])
        return effects

    def _warn_if_noise(self, X: Rows, effects: Tensor, chosen: Array) -> None:
        """Measure these groups again under another seed, and say if the two hardly agree."""
        fit, first = self.fit, effects[:, to_tensor(chosen, effects.device, None)]
        if not len(chosen) or torch.equal(
            whole := fit.refit(fit.weight, 1).latent(X), self.whole.latent(X)
        ):
            return
        second = torch.stack(
            [whole - fit.without(self.groups.rows(g), 1).latent(X) for g in chosen], 1
        )
        share = float((first - second).square().sum() / (first.square() + second.square()).sum())
        if share > _NOISY:
            warnings.warn(
                f"About {min(share, 1):.0%} of the variance of these effects is noise: another "
                "seed gives other values. Use larger groups or a steadier model, such as more "
                "trees, or average over many refits with LocalDatamodel.fit(groups=...).",
                UnreliableScoresWarning,
                stacklevel=5,
            )


@dataclass(frozen=True)
class GroupSteps(GroupRemoval):
    """The groups that are not refitted take one Newton step for all their rows."""

    fit: HasPosterior
    #: ``(n, B, T)``: the effects of a group's steps add up to the group's. NaN if it is undefined.
    steps: Tensor
    #: ``(n, C)``: each row's latent with its group minus without it.
    shift: Tensor

    @classmethod
    def of(cls, fit: HasPosterior, groups: Groups) -> "GroupSteps":
        """One step for each group, with no verdict on it. A group of one row has its step."""
        scores, posterior, X = fit.scores, fit.posterior, fit.rows
        steps, shift = scores.steps.clone(), scores.shift.clone()
        for size, rows in _batches(groups, steps.shape[1]):
            at = to_tensor(rows, CPU, None)
            rest = X[rows], *move((scores.held(at), scores.pull(at)), fit.device)
            one = len(rows) == size
            found = posterior.joint_steps(*rest) if one else posterior.steps_by_group(*rest, size)
            steps[at], shift[at] = move(found, CPU)
        weights = to_tensor(groups.totals(fit.weight)[groups.codes, None], fit.device)
        shift += (weights * fit.drift(X)).cpu()
        return cls(fit, groups, np.zeros(len(groups), dtype=bool), steps, shift)

    def _unrefitted_predictions(self, method: str) -> Array:
        latent = (self.fit.scores.linearization.latent - self.shift).to(self.fit.device)
        return self.fit.respond(latent, self._variance, method)

    def _unrefitted_effects(self, X: Rows, latent: Tensor, run: slice) -> Tensor:
        fit, groups, rows = self.fit, self.groups, self.groups.rows(run)
        weights = to_tensor(groups.totals(fit.weight)[run, None], fit.device)
        effects = weights * (fit.drift(X) + torch.zeros_like(latent))[:, None]
        if len(rows):
            steps = self.steps[to_tensor(rows, CPU, None)].to(fit.device)
            effects += fit.posterior.summed_effects(X, fit.data.X[rows], steps, groups.sizes[run])
        return effects

    def _variance(self) -> Tensor:
        variance = self.fit.loo_variance().cpu()
        several = np.flatnonzero(self.groups.sizes > 1).tolist()
        for group in tqdm(several, desc="Variances", unit="group", delay=5, leave=False):
            change = Change.without(self.fit, self.groups.rows(group))
            variance[to_tensor(change.leaving, CPU, None)] = change.at(change.Z)[1]().cpu()
        return variance.to(self.fit.device)

    def too_long(self, among: Array, method: str) -> Array:
        """The groups whose step is in doubt at their own rows, where it moves the latent most."""
        fit, groups = self.fit, self.groups
        long: Array = among & (groups.sizes == 1) & (groups.totals(fit.unreliable) > 0)
        long |= among & moves_penalty(fit, groups.totals(fit.weight))
        if fit.quadratic:
            return long
        length, small = to_numpy(fit.likelihood.step_length(self.shift)), groups.sizes <= _SMALL
        long |= among & small & (groups.totals(length > RELIABLE_STEP) > 0)
        far = groups.totals(length > _PLAINLY_SHORT) > 0
        doubtful = np.flatnonzero(among & ~small & far).tolist()
        for group in tqdm(doubtful, desc="Checking", unit="group", delay=5, leave=False):
            change = Change.without(fit, groups.rows(group))
            fall = self.shift[to_tensor(change.leaving, CPU, None)].to(fit.device)
            long[group] = untrusted(change, change.Z, fall, method).any()
        return long


def _batches(groups: Groups, n_outputs: int) -> Iterable[tuple[int, Array]]:
    """A size, and the rows of one or more groups of that size; groups of one row are left out."""
    batches = []
    for size in np.unique(groups.sizes[groups.sizes > 1]).tolist():
        rows, count = groups.of_size(size), max(1, _BATCHED_LATENTS // (size * n_outputs))
        batches += [(size, rows[at : at + count].ravel()) for at in range(0, len(rows), count)]
    bar: Iterable[tuple[int, Array]] = tqdm(batches, desc="Leaving out", delay=5, leave=False)
    return bar


def _sole_holders(fit: Fit, groups: Groups) -> Array:
    """The groups that hold all the weight of some class."""
    sole, present = np.zeros(len(groups), dtype=bool), fit.weight > 0
    for code in [] if fit.data.codes is None else np.unique(fit.data.codes[present]):
        holders = groups.codes[present & (fit.data.codes == code)]
        sole[holders[0]] |= (holders == holders[0]).all()
    return sole

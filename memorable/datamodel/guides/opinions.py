"""The guide of networks and tree ensembles: each retrained model's own formula."""

from dataclasses import replace

import numpy as np

from memorable.datamodel.guides.contract import AveragedGuide
from memorable.datamodel.learner import Learner
from memorable.fit import Fit
from memorable.fit.effects import Effects, HasOpinions


class FormulaOfEachModel(AveragedGuide):
    """For a family whose fits have ``opinions``."""

    def opinions(
        self, learner: Learner, model: Fit, n_asked: int, wanted: tuple[int, ...], *, own: bool
    ) -> Effects:
        assert isinstance(model, HasOpinions)
        count = learner.n_guided(n_asked)
        X, measure = learner.plan.queries[:count], learner.measure
        measure = replace(measure, target=measure.target[:count])
        found = model.opinions(X, measure, learner.units.rows, wanted, own=own)
        latent = (
            measure.target if learner.score is None else model.latent(X)
        )  # only a score needs it
        columns = [learner.by_column(each, latent, slice(None)) for each in found.on_queries]
        return Effects(np.array(columns, dtype=np.float32), found.own)

"""Local datamodels: what each candidate row adds to an output, measured by retraining.

Shapes: N candidates, m queries, M subsets. A *column* is one output of one query, so there are m
or m C of them. A *draw* is one subset, or a complementary pair of subsets that share their seeds.
"""

from memorable.datamodel.budget import plan_budget
from memorable.datamodel.estimator import LocalDatamodel

__all__ = ["LocalDatamodel", "plan_budget"]

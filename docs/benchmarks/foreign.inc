.. _foreign-benchmarks:

Other libraries' models
-----------------------

``python examples/benchmarks/bench_foreign.py DATA``. A plain ``LogisticRegression`` on digits, with 1,000
base rows and 500 candidates, reaches an LDS of 0.988 from 32 subsets. Without its guide it has 0.248.

The trees have their libraries' defaults, 2,000 rows and 500 queries. The truth is one refit on each of
50 fresh halves. Each cell is the LDS from one fit, and then from 8 subsets.

======================== ============ ==================
Model                    Adult        California housing
======================== ============ ==================
``HistGradientBoosting`` 0.48, 0.57   0.46, 0.55
``GradientBoosting``     0.52, 0.60   0.46, 0.49
``RandomForest``         0.47, 0.58   0.54, 0.65
LightGBM                 0.51, 0.58   0.46, 0.56
XGBoost                  0.51, 0.62   0.28, 0.40
======================== ============ ==================

The ``speed`` case times those 8 subsets against plain refits, and at ten times the rows.

.. _any-model-benchmarks:

Models with no formula
~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_any_model.py DATA``: 1,000 rows, 100 queries and 16 subsets. The truth is one
refit on each of 50 fresh halves. Each cell is the LDS of a datamodel, and then that of ``from_fitted``. The
smoothers were chosen on other rows of California housing and Adult, and never on wine quality. Lasso and L1
logistic regression have a formula, which the datamodel mixes with the smoothers.

========================== ================== ============
Regressor                  California housing Wine quality
========================== ================== ============
Lasso                      0.97, 0.96         0.97, 0.93
SVR                        0.86, 0.87         0.89, 0.89
10 neighbours              0.71, 0.71         0.78, 0.78
MLP                        0.55, 0.55         0.52, 0.52
Stacking                   0.80, 0.80         0.85, 0.85
Boosting, absolute error   0.50, 0.51         0.12, 0.13
========================== ================== ============

========================== ================== ============
Classifier                 Adult              Wine quality
========================== ================== ============
L1 logistic                0.91, 0.80         0.98, 0.98
SVC                        0.80, 0.79         0.85, 0.85
15 neighbours              0.82, 0.80         0.84, 0.84
MLP                        0.83, 0.82         0.83, 0.82
Bernoulli naive Bayes      0.82, 0.81         0.72, 0.69
AdaBoost                   0.48, 0.47         0.50, 0.52
========================== ================== ============

The guide takes 0.4 to 1.0 s. ``fidelity_`` was within 0.11 of these figures, and mostly below them.

Outputs that jump are served poorly. Wine quality is a whole number, so the median in a leaf moves in whole
steps. An SVC of many classes gives a count of votes, and a vote between two unlikely classes moves the margin
as much as anything does. It has an LDS of 0.24 on digits, and 0.69 on 1,440 texts of banking77.

With 200 rows, the 95% intervals from 16 subsets hold 94% to 97% of the weights of 3,000 unguided subsets, for
SVR, SVC and neighbours. For Lasso they hold 99.5%.

For 1,000 queries of a Huber regression, the guide takes 2.6 s on 10,000 rows and 25 s on 100,000. The process
then peaks at 2.8 GB, of which the weights and their errors are 1.6 GB.

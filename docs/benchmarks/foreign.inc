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
``HistGradientBoosting`` 0.48, 0.56   0.46, 0.56
``GradientBoosting``     0.52, 0.55   0.46, 0.47
``RandomForest``         0.47, 0.56   0.54, 0.64
LightGBM                 0.51, 0.56   0.46, 0.56
XGBoost                  0.51, 0.60   0.28, 0.40
======================== ============ ==================

On Adult, the 8 subsets take 3.5 s for histogram boosting and 3.4 s for a forest, which is the time of 24
and 20 plain refits. Ten times the rows take 4.6 and 8.1 times as long.

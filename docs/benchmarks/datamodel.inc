Datamodels
----------

Speed
~~~~~

``python examples/benchmarks/bench_datamodel_speed.py DATA``. We are charged for the whole ``fit``
at its defaults, with the full fit, the guide, the held-out subsets and the estimate, and credited
with ``n_subsets`` models alone. A loop only fits and predicts, on one thread or all, whichever is
faster. Logistic regression is a median of three runs, ridge of five, and the others ran once.

============================================== ========== ============== =====
Model; base rows + candidates; subsets         Per second The loop       Ratio
============================================== ========== ============== =====
Logistic, digits; 1,000 + 500; 512             600        scikit-learn   22x
The same; 2,048                                934        scikit-learn   34x
Ridge, diabetes; 242 + 100; 2,048              35,200     scikit-learn   22x
GP, breast cancer; 300 + 150; 512              65         our own GP     12x
Softmax GP, digits; 400 + 200; 256             15         our own GP     6.7x
MLP 64-64-10, digits; 1,000 + 500; 512         18         skorch         11x
============================================== ========== ============== =====

Nearly half of the MLP's time goes to its guide, its held-out subsets and the scores of the full fit.
The stacks alone are 29 times as fast as skorch (``bench_net.py --only stack``).

A training epoch with dropout makes 963 torch calls, for 16 models and for 128 (``calls``). Two Dask
workers of one thread are 1.64 times as fast as one on logistic stacks, and 1.78 times on MLP stacks
(``dask``).

Accuracy
~~~~~~~~

``python examples/benchmarks/bench_datamodel.py DATA``. The linear datamodeling score (LDS) is the
rank correlation of predicted with retrained margins on fresh subsets, averaged over the queries. For
logistic regression on digits, with 1,000 base rows and 500 candidates, the truth is scikit-learn's
refits on 100 subsets. In brackets is the score with ``paired=True``.

================ ======= =============
Estimator        Subsets LDS
================ ======= =============
``"guided"``     64      0.994
``"regression"`` 512     0.950 (0.700)
``"regression"`` 2,048   0.992 (0.994)
``"difference"`` 64      0.316
``"difference"`` 4,096   0.936 (0.888)
================ ======= =============

The ``penalty`` case compares ``"regression"`` with ``RidgeCV`` on the same masks and outputs. At 64
subsets the relative squared error of the weights is 0.874 against 0.886, and at 512 it is 0.083
against 0.085. Our 95% intervals cover 97.0% and 95.0% of the true weights.

Networks, from a few subsets
~~~~~~~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_datamodel_nets.py DATA``, with nothing tuned. The truth is a mean over
6 seeds on each of 32 fresh halves; for digits, 16 seeds on 64. Its own noise sets the ceiling.

================================================ ======= ====== ====== ====== ====== =======
Network; rows                                    One fit 2      8      16     32     Ceiling
================================================ ======= ====== ====== ====== ====== =======
MLP 784-128-10; 5,000 of MNIST                   0.606   0.738  0.825         0.855  0.969
MLP 64-64-10; 1,000 + 500 digits                 0.581   0.794  0.860         0.875  0.935
Two convolutions; 3,000 of CIFAR-10              0.447   0.663         0.807         0.907
MLP regressor; 3,000 of California housing       0.423   0.570  0.744         0.804  0.954
================================================ ======= ====== ====== ====== ====== =======

The columns are numbers of subsets. One fit is ``influence``: under ``"sites"`` for MNIST, where
``"kron"`` gives 0.581; under ``"kron"`` for digits and CIFAR-10; and exact for California.

On one thread, with another job on the second core, the MNIST fit takes 6 s, and its datamodels 10, 33 and
84 s. The CNN's take 24 and 139 s. ``--picture`` draws the figure in :doc:`/guide/datamodel`, where
kronfluence has 0.561 at the best of three dampings.

Banzhaf values
~~~~~~~~~~~~~~

``python examples/benchmarks/bench_banzhaf.py DATA``: the value of each of 500 digits to the accuracy of a
``LogisticRegression``. The reference is an unguided run of 30,000 subsets, and the error is relative to its
norm. Each tool had one thread, while another job had the second core.

======================================= ======= ===== ===========
Method                                  Seconds Error Correlation
======================================= ======= ===== ===========
Ours, 64 subsets                        0.53    0.66  0.79
Ours, 2,048 subsets                     4.3     0.40  0.92
pyDVL 0.10, MSR with 500 updates        81      1.01  0.71
======================================= ======= ===== ===========

The published design
~~~~~~~~~~~~~~~~~~~~

The ``cifar`` case: a logistic head on CIFAR-10 features, with 40,000 base rows, 10,000 candidates,
10,000 queries and 64 subsets. The measured variance is the mean squared gap between the
``"difference"`` weights and the guided ones, on 2,000 queries.

====================================== ======================================================
Peak memory                            4.0 GB
σ², Ω                                  0 (the fit is deterministic), 0.0297
Additivity                             0.998
LDS                                    0.997 guided, as for the guide alone; 0.073 difference
Variance of a ``"difference"`` weight  4.81e-4 measured, 4.65e-4 predicted
====================================== ======================================================

``examples/benchmarks/datamodel_cnn.py`` is the same experiment for a small CNN on the images. It has
been run only at its brief default size.

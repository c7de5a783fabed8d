Datamodels
----------

Speed
~~~~~

``python examples/benchmarks/bench_datamodel_speed.py DATA``. The table compares models trained per
second. Our rate is ``n_subsets`` over the time of the whole ``fit`` at its defaults. That time includes
the full fit, the guide, the held-out subsets and the estimate. The loop only fits and predicts, on one
thread or on all, whichever is faster. Logistic regression is a median of three runs, ridge of five, and
the others ran once.

============================================== ========== ============== =====
Model; base rows + candidates; subsets         Per second The loop       Ratio
============================================== ========== ============== =====
Logistic, digits; 1,000 + 500; 512             600        scikit-learn   22x
The same; 2,048                                934        scikit-learn   34x
Ridge, diabetes; 242 + 100; 2,048              35,200     scikit-learn   22x
GP, breast cancer; 300 + 150; 512              57         our own GP     10x
Softmax GP, digits; 400 + 200; 256             16         our own GP     7.9x
MLP 64-64-10, digits; 1,000 + 500; 512         28         skorch         19x
============================================== ========== ============== =====

A training epoch with dropout makes 1,083 torch calls, for 16 models and for 128 (``calls``). Two Dask
workers of one thread are 1.64 times as fast as one on logistic stacks, and 1.78 times on MLP stacks
(``dask``).

The ``engines`` case takes four problems on which stacks gain least. There the default engine is 1.7 to 11
times as fast as joblib on both cores.

The ``scaling`` case is ridge on California housing, with 5,000 base rows. Each line after the first has ten
times as much of one thing. No run adds over 0.33 GB to the process.

======= ========== ======= ============ ================
Subsets Candidates Queries ``"guided"`` ``"difference"``
======= ========== ======= ============ ================
512     1,000      400     0.15 s       0.13 s
5,120   1,000      400     1.17 s       0.47 s
512     10,000     400     1.46 s       0.51 s
512     1,000      4,000   0.89 s       0.74 s
======= ========== ======= ============ ================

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

``python examples/benchmarks/bench_datamodel_nets.py DATA``, with nothing tuned. Each figure is an LDS. The
truth is real retraining on 32 fresh halves of the candidates, averaged over 6 seeds each. For digits it is
64 halves and 16 seeds. That truth is itself noisy, so no method can score above the *ceiling*.

========================================== ============ ===== ===== ===== ===== =======
Network; rows                              One fit      2     8     16    32    Ceiling
========================================== ============ ===== ===== ===== ===== =======
MLP 784-128-10; 5,000 of MNIST             0.606, 0.581 0.738 0.825       0.855 0.969
MLP 64-64-10; 1,000 + 500 digits           0.720, 0.581 0.794 0.860       0.875 0.935
Two convolutions; 3,000 of CIFAR-10        0.645, 0.447 0.662       0.807       0.906
MLP regressor; 3,000 of California housing 0.549, 0.423 0.570 0.744       0.804 0.954
========================================== ============ ===== ===== ===== ===== =======

The numbered columns are datamodels with that many subsets. "One fit" is ``influence``, first with
``hessian="sites"`` and then with ``"kron"``. For California the second figure is with ``"exact"``.

On MNIST, one fit takes 5.0 s with ``"sites"`` and 0.9 s with ``"kron"``. The three datamodels take 7, 21 and
50 s. For the CNN, one fit takes 20 s or 5 s, and the two datamodels 16 and 96 s. ``--picture`` draws the
figure in :doc:`/guide/datamodel`.

Banzhaf values
~~~~~~~~~~~~~~

``python examples/benchmarks/bench_banzhaf.py DATA``: the value of each of 500 digits to the accuracy of a
``LogisticRegression``. The reference is an unguided run of 30,000 subsets, and the error is relative to its
norm. The reference's own error is 0.13.

======================================= ======= ===== ===========
Method                                  Seconds Error Correlation
======================================= ======= ===== ===========
Ours, 64 subsets                        0.50    0.66  0.79
Ours, 2,048 subsets                     3.6     0.40  0.92
pyDVL 0.10, MSR with 500 updates        88      1.01  0.71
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

``python examples/benchmarks/datamodel_cnn.py DATA --checkpoint FOLDER`` is the same experiment for a small CNN
on the images, in stacks: 8,000 base images, 2,000 candidates and 2,000 queries. It trains 32 subsets three
times each, and holds out 20 more. The run was stopped and resumed from its checkpoint several times.

====================================== ======================================================
Time                                   About 36 minutes: 96 fits of 16 s, and 60 of 10 s
Peak memory, after resuming            1.3 GB
Accuracy on the queries                0.60
σ², Ω                                  0.585, 0.016
Additivity                             -0.07
LDS                                    0.13 guided, as for the guide alone; -0.01 difference
Variance of a ``"difference"`` weight  0.0255 measured, 0.0249 predicted
====================================== ======================================================

The seed moves an output far more than the candidates do. So a mean of three repeats is mostly noise, and no
weights could have a high LDS or additivity against it. The guide still finds like images:

.. image:: /images/cifar10_datamodel.jpg
   :alt: Six test images, each beside the four training images that raise its margin most, and that lower it most.

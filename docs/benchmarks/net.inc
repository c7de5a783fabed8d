Networks
--------

``python examples/benchmarks/bench_net.py DATA --only CASE``. The cases ``peers_mlp``, ``lds`` and
``cnn`` need kronfluence 1.0.1, laplace-torch 0.5.1 and dattri 0.3.0, from
``examples/benchmarks/requirements-net.txt``. Each ratio comes from one process. "Scores" is a whole
``fit`` with ``max_epochs=0`` and ``hessian="kron"``; every library gets the same trained network.

.. list-table::
   :header-rows: 1
   :widths: 14 36 18 32

   * - Case
     - Work
     - Target
     - Result
   * - ``mnist``
     - MLP 784-128-10, 60,000 rows: scores against 8 epochs
     - at most 1.5x, under 2 GB
     - 0.65x (3.7 s against 5.7 s), 1.3 GB
   * - ``peers_mlp``
     - 5,000 rows: scores against kronfluence's factors and self-influence
     - 20x faster
     - 49x (0.66 s against 32.7 s)
   * - ``peers_mlp``
     - the same against laplace-torch's Kronecker variances
     - 50x faster
     - 294x (its variances timed on 500 rows, and multiplied by ten)
   * - ``lds``
     - the 500 x 5,000 influence matrix against kronfluence, factors aside
     - 3x faster
     - 4.5x (1.7 s against 7.8 s, its fastest run)
   * - ``lds``
     - that matrix's LDS on test margins, over 50 half-subsets x 3 seeds
     - 0.55, and no lower than the peers
     - 0.575. kronfluence has 0.346 at its default damping and 0.553 at the best of five; TRAK from
       the one network has 0.235
   * - ``cnn``
     - two convolutions and a hidden Linear layer, 3,000 CIFAR-10 images: scores against
       kronfluence's factors and self-influence
     - 3x faster, under 4 GB
     - 3.6x (16.5 s against 59.6 s), 1.0 GB
   * - ``cnn``
     - three convolutions and no hidden Linear layer
     - the same
     - **0.42x** (25.5 s against 10.7 s), 0.9 GB
   * - ``stack``
     - MLP 64-64-10, digits, 1,000 base rows and 500 candidates: models per second against a skorch
       loop with as many steps
     - 10x
     - 17x (0.082 s against 1.40 s a model); 8.5x a loop of our own refits

Each time is from one run, except our scores in ``peers_mlp`` and our matrix in ``lds``, which are
medians of three. The flags were ``--runs 1`` for ``mnist`` and ``--images 3000`` for ``cnn``.
``stack`` times 256 stacked models and 8 of each loop.

The advantage comes from Linear layers, where no per-row gradient is formed. A convolution has no
such shortcut, and leverage takes one backward pass for each of the ten classes where self-influence
takes one in all. So kronfluence is faster on a network that is nearly all convolutions.

A network on ten times the rows
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

From the ``mnist`` case. Memory is the peak of the whole process, with all of MNIST loaded.

====== ======== ==================== ====== =========== =========================
Rows   8 epochs The same with skorch Scores Peak of fit ``influence``, 50 queries
====== ======== ==================== ====== =========== =========================
6,000  0.65 s   0.99 s               0.64 s 0.82 GB     0.30 s, 0.93 GB
60,000 5.66 s   9.64 s               3.70 s 1.34 GB     4.04 s, 1.77 GB
====== ======== ==================== ====== =========== =========================

Approximate Hessians against the exact one
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

The ``agreement`` case, on one network for each line. The target is a rank correlation of 0.95 for
``"kron"``. The error is that of the rows' leave-one-out steps, relative to their norm. In brackets
is the error of the alternative to our rule: the exact formula, with each row's curvature scaled down
until its leverage is at most 0.9.

.. list-table::
   :header-rows: 1

   * - Data
     - Leverage rank correlation: ``kron``
     - ``diag``
     - ``last_layer``
     - Error: ``kron``
     - ``diag``
   * - iris
     - **0.927**
     - 0.826
     - 0.878
     - 0.32 (4.2)
     - 12.9 (116)
   * - breast cancer
     - 1.000
     - 0.995
     - 0.997
     - 0.46 (4.8)
     - 2.7 (35)
   * - diabetes
     - 0.970
     - 0.413
     - 0.850
     - 0.32 (5.1)
     - 0.55 (11)
   * - digits, MLP
     - 0.994
     - 0.981
     - 0.989
     - 0.30 (3.0)
     - 2.5 (13)
   * - digits, CNN with BatchNorm
     - 0.996
     - 0.992
     - 1.000
     - 0.51 (2.2)
     - 0.37 (4.2)

On iris ``"kron"`` misses the target; ``"auto"`` is exact at that size.

.. _deep-benchmarks:

Deep networks
~~~~~~~~~~~~~

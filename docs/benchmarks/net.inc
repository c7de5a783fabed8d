Networks
--------

``python examples/benchmarks/bench_net.py DATA --only CASE``. The cases ``peers_mlp``, ``lds`` and
``cnn`` need kronfluence 1.0.1, laplace-torch 0.5.1 and dattri 0.3.0, from
``examples/benchmarks/requirements-net.txt``. Each ratio comes from one process. "Scores" is a whole
``fit`` with ``max_epochs=0`` and ``hessian="kron"``; every library gets the same trained network.

.. list-table::
   :header-rows: 1
   :widths: 14 50 36

   * - Case
     - Work
     - Result
   * - ``mnist``
     - MLP 784-128-10, 60,000 rows: scores against 8 epochs
     - 0.65x (3.7 s against 5.7 s), 1.3 GB
   * - ``peers_mlp``
     - 5,000 rows: scores against kronfluence's factors and self-influence
     - 49x (0.66 s against 32.7 s)
   * - ``peers_mlp``
     - the same against laplace-torch's Kronecker variances
     - 294x (its variances timed on 500 rows, and multiplied by ten)
   * - ``lds``
     - the 500 x 5,000 influence matrix against kronfluence, factors aside
     - 4.5x (1.7 s against 7.8 s, its fastest run)
   * - ``lds``
     - that matrix's LDS on test margins, over 50 half-subsets x 3 seeds
     - 0.575. kronfluence has 0.346 at its default damping and 0.553 at the best of five; TRAK from
       the one network has 0.235
   * - ``cnn``
     - two convolutions and a hidden Linear layer, 3,000 CIFAR-10 images: scores against
       kronfluence's factors and self-influence
     - 3.6x (16.5 s against 59.6 s), 1.0 GB
   * - ``cnn``
     - three convolutions and no hidden Linear layer
     - 0.42x (25.5 s against 10.7 s), 0.9 GB

Each time is from one run, except our scores in ``peers_mlp`` and our matrix in ``lds``, which are
medians of three. The flags were ``--runs 1`` for ``mnist`` and ``--images 3000`` for ``cnn``.

The advantage comes from Linear layers, where no per-row gradient is formed. In a small network that is
nearly all convolutions, leverage takes one backward pass for each of the ten classes, where
self-influence takes one in all. So kronfluence is faster there.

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

The ``agreement`` case, on one network for each line.
The error is that of the rows' leave-one-out steps, relative to their norm. In brackets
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
     - 0.927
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

On iris, where ``"kron"`` is weakest, ``"auto"`` is exact.

.. _deep-benchmarks:

Deep networks
~~~~~~~~~~~~~

``python examples/benchmarks/bench_deep.py DATA``. It needs kronfluence, and downloads two models.

.. list-table::
   :header-rows: 1
   :widths: 14 46 40

   * - Case
     - Work
     - Result
   * - ``trunk``
     - Scores and five queries for a head on a frozen trunk, on 5,000 images
     - 1.1 forward passes for a small CNN, and 1.5 for a pretrained ResNet-18. With the head's
       training, 1.7 and 1.6.
   * - ``resnet``
     - ResNet-9 at half width, on 1,000 images, against kronfluence's factors and self-influence
     - 3.7x as fast (48 s against 181 s)
   * - ``resnet``
     - Influence on 20 queries
     - 1.1x as fast (10.5 s against 11.8 s)
   * - ``transformer``
     - all-MiniLM-L6-v2 with every weight fine-tuned, on 400 banking77 texts with 10% flipped
       (``--texts 400``)
     - 113 s and 4.3 GB, against kronfluence's 305 s and 3.9 GB. Average precision 0.70, against 0.65
       for its self-influence. The training loss alone does best, with 0.73.
   * - ``classes``
     - An MLP with 1,000 classes against 10, on 10,000 rows; one thread, with the other core busy
     - 4.9 times as long, where a forward pass takes 2.0 times
   * - ``dataset``
     - Training and scores, on a Dataset of 1.6 GB against one of a tenth
     - 8.4 times as long, and 0.15 GB more memory

The error of keeping a few directions is held by a test, against all the classes. With four directions of 40
classes, leverage keeps a rank correlation above 0.95; with two of six, above 0.9. In both, leverage and
influence are off by less than a fifth of their norm.

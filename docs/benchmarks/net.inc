Networks
--------

``python examples/benchmarks/bench_net.py DATA --only CASE``. The cases ``peers_mlp``, ``lds`` and
``cnn`` need kronfluence 1.0.1, laplace-torch 0.5.1 and dattri 0.3.0, from
``examples/benchmarks/requirements-net.txt``. Each ratio comes from one process. "Scores" is a whole
``fit`` with ``max_epochs=0`` and ``hessian="kron"``, or in ``cnn`` the default; every library gets the same trained network.

.. list-table::
   :header-rows: 1
   :widths: 14 50 36

   * - Case
     - Work
     - Result
   * - ``mnist``
     - MLP 784-128-10, 60,000 rows: scores against 8 epochs of training
     - as long (3.9 s each), 1.3 GB
   * - ``peers_mlp``
     - 5,000 rows: scores against kronfluence's factors and self-influence
     - 49x as fast (0.46 s against 22.7 s)
   * - ``peers_mlp``
     - the same against laplace-torch's Kronecker variances
     - 372x as fast (its variances timed on 500 rows, and multiplied by ten)
   * - ``lds``
     - the 500 x 5,000 influence matrix against kronfluence, factors aside
     - 5.1x as fast (1.7 s against 8.4 s, its fastest run)
   * - ``lds``
     - that matrix's LDS on test margins, over 50 half-subsets x 3 seeds
     - 0.572. kronfluence has 0.335 at its default damping and 0.561 at the best of five; TRAK from
       the one network has 0.239
   * - ``cnn``
     - two convolutions and a hidden Linear layer, 3,000 CIFAR-10 images: scores against
       kronfluence's factors and self-influence
     - 12x as fast (3.4 s against 42.6 s), 1.3 GB
   * - ``cnn``
     - three convolutions and no hidden Linear layer
     - 2.4x as fast (3.7 s against 8.8 s), 1.5 GB

Our times are medians of three runs, except in ``cnn``, which ran once with ``--images 3000``. The peers
ran once. The :term:`LDS` says how well effects predict retraining.

A CNN against its retraining
~~~~~~~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_yardsticks.py YARDSTICKS``. The folder holds a narrow ResNet-9 for CIFAR-10 with its own
training loop, and its margins on 200 queries after real retraining on many halves. The ranges are over three seeds.

============================ ============ ======================================================
Method                       LDS          Time
============================ ============ ======================================================
One fit                      0.34 to 0.38 2.2 s
kronfluence, at its defaults 0.33 to 0.38 6.6 s, which is 2.8 to 3.0 times as long
A datamodel of 8 subsets     0.56 to 0.57 2.4 to 3.3 times the plain training of those 8; 1.2 GB
============================ ============ ======================================================

A network on ten times the rows
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

From the ``mnist`` case. Memory is the peak of the whole process, with all of MNIST loaded.

====== ======== ==================== ====== =========== =========================
Rows   8 epochs The same with skorch Scores Peak of fit ``influence``, 50 queries
====== ======== ==================== ====== =========== =========================
6,000  0.42 s   0.81 s               0.49 s 0.81 GB     0.24 s, 0.85 GB
60,000 3.90 s   8.21 s               3.94 s 1.33 GB     4.14 s, 1.46 GB
====== ======== ==================== ====== =========== =========================

Approximate Hessians against the exact one
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

The ``agreement`` case, on one network for each line.
The error is that of the rows' leave-one-out
shifts, relative to their size. The figure in brackets shows why we do not use the exact formula with an
approximate Hessian. It is the error of that formula, even with each row's leverage capped at 0.9.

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
     - 0.7 forward passes for a small CNN, and 0.9 for a pretrained ResNet-18. With the head's
       training, 1.2 and 1.1.
   * - ``head``
     - Scores for a 256-to-10 head on a small frozen trunk, on 600 images
     - 1.5 forward passes. The head alone takes about 0.7 s, so under a faster trunk it is more.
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
     - An MLP with 1,000 classes against 10, on 10,000 rows
     - 5.4 times as long (8.0 s, 3.1 GB), where a forward pass takes 1.5 times
   * - ``dataset``
     - Training and scores, on a Dataset of 1.6 GB against one of a tenth
     - 8.4 times as long, and 0.15 GB more memory

The error of keeping a few directions is held by a test, against all the classes. With four directions of 40
classes, leverage keeps a rank correlation above 0.99; with two of six, above 0.94. In both, leverage and
influence are off by less than a fifth of their norm.

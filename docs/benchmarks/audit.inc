.. _audit_benchmarks:

The audit
---------

``python examples/benchmarks/bench_audit.py DATA``, with ``OMP_NUM_THREADS=1``.

Beside Datalab
~~~~~~~~~~~~~~

The ``against_datalab`` case plants faults in public data, under a logistic model. A tenth of the labels are
flipped, but CIFAR-10N keeps its ``aggre_label``. 2% of the rows are repeated and 2% of the test rows leak, half of each with small changes. 0.5% of the rows are outliers. Exact
copies that the data already had count as true, but its own near duplicates and outliers count as mistakes.

cleanlab's Datalab gets five folds of the same model, the model's features, and its default checks. It has no check
for leaks, so we ran its duplicate check on both sets together, untimed. Each cell has our precision / recall,
and then Datalab's, from one run. Our limits for near duplicates and outliers were chosen on these data sets,
with other planted rows.

.. list-table::
   :header-rows: 1

   * - Data
     - Probably wrong
     - Duplicates
     - Outliers
     - Leaks
     - Seconds
   * - Wine quality, 5,327 rows
     - 0.65 / 0.04; 0.19 / 0.76
     - 0.94 / 1.00; 0.90 / 1.00
     - 0.25 / 1.00; 0.21 / 0.65
     - 0.91 / 1.00; 0.89 / 1.00
     - 2.8; 0.8
   * - Adult, 26,699 rows
     - 0.75 / 0.53; 0.50 / 0.70
     - 0.81 / 0.99; 0.19 / 1.00
     - 0.92 / 0.96; 0.00 / 0.00
     - 0.70 / 1.00; 0.12 / 1.00
     - 11; 17
   * - banking77, 10,253 rows
     - 0.83 / 0.93; 0.67 / 0.79
     - 0.51 / 0.59; 0.39 / 0.59
     - 0.97 / 0.60; 1.00 / 0.24
     - 0.29 / 0.65; 0.21 / 0.65
     - 51; 20
   * - CIFAR-10N features, 20,500 rows
     - 0.90 / 0.42; 0.60 / 0.57
     - 0.99 / 1.00; 0.99 / 1.00
     - 0.94 / 1.00; 1.00 / 1.00
     - 1.00 / 1.00; 1.00 / 1.00
     - 47; 23

"Probably wrong" is a shorter list than Datalab's, so it is more precise and often finds fewer. On wine the model is
right about half the time, and almost no label reaches a chance of a half. Taking as many rows as Datalab flags, our
precision / recall is 0.18 / 0.74 on wine, 0.52 / 0.73 on Adult, 0.80 / 0.94 on banking77 and 0.70 / 0.66 on CIFAR-10N.
About two thirds of our time goes to the refits for the cleanings and to the rows' effects, which Datalab does not have.

Does the advice hold?
~~~~~~~~~~~~~~~~~~~~~

The ``recommendation`` case audits up to 3,000 rows, follows the advice, and scores on other rows with true
labels. It has 14 pairs of a data set (Adult, wine, digits, California housing) and a model (linear, neighbours,
boosting, forest). With the labels as they are, no cleaning was recommended for any of them. With a fifth made wrong,
six were. Each drops the most suspect rows, and each raised the fresh score:

=============================== =============== ==========
Data and model                  Stated gain     Fresh gain
=============================== =============== ==========
Adult, logistic                 0.014 ± 0.005   0.004
Adult, neighbours               0.026 ± 0.008   0.045
Digits, logistic                0.020 ± 0.007   0.020
Digits, neighbours              0.012 ± 0.004   0.007
Digits, boosting                0.029 ± 0.009   0.023
California housing, boosting    0.058 ± 0.013   0.775
=============================== =============== ==========

The advice is cautious: on so few rows, with wrong labels among those that score, most gains cannot be shown.

Ten times the rows
~~~~~~~~~~~~~~~~~~

The ``scale`` case audits rows like Adult's under a logistic Pipeline. 10,000 rows take 4.4 s, and 100,000 take
49 s, with a peak of 1.0 GB for the whole process.

Jobs
----

``python examples/benchmarks/bench_applications.py DATA``.

Damage and pruning
~~~~~~~~~~~~~~~~~~

The ``damage`` case: an MLP 784-100-10 on all of MNIST, retrained from scratch for as many steps as 5
epochs of all the rows. Each figure is the test error in percent, a mean of three runs, when rows are
ranked by residual / leverage / lambda.

.. list-table::
   :header-rows: 1
   :widths: 40 30 30

   * - Training rows
     - ``prior_precision=20``
     - ``prior_precision=1``
   * - All
     - 1.99
     - 2.04
   * - Without a random 20%
     - 2.08
     - 2.21
   * - Without the most memorable 20%
     - 4.39 / 4.44 / 4.28
     - 3.69 / 3.77 / 3.75
   * - Without the least memorable 20%
     - 1.94 / 1.97 / 1.96
     - 1.99 / 2.03 / 2.04
   * - Only the most memorable 20%
     - 1.87 / 1.91 / 1.85
     - 2.00 / 2.03 / 2.06
   * - Only a random 20%
     - 3.35
     - 3.29

Removing the most memorable rows gives 2.1 times the error of removing random ones under the stronger
prior. Under the weaker one it gives 1.67 to 1.71 times, and ``fit`` warns that five epochs leave the
network far from its optimum.

Wrong labels
~~~~~~~~~~~~

``python examples/benchmarks/bench_labels.py DATA``. cleanlab gets its default score, and probabilities
from five shuffled folds of the same model. Each cell has our figure, and then cleanlab's. Precision and
recall are those of the verdict, and average precision is that of the ranking.

CIFAR-10N (Wei et al., ICLR 2022) has human labels. Its rows are the 50,000 CIFAR-10 features, under a
logistic model with ``C=0.003``. "Imbalanced" thins the classes from 5,000 rows down to 250. The other
labels are flipped at random; Adult is a mean over three seeds.

.. list-table::
   :header-rows: 1

   * - Data
     - Average precision
     - Precision
     - Recall
     - Seconds
   * - CIFAR-10N, ``aggre_label``
     - 0.773, 0.742
     - 0.73, 0.63
     - 0.65, 0.59
     - 17, 29
   * - CIFAR-10N, ``worse_label``
     - 0.945, 0.924
     - 0.92, 0.90
     - 0.77, 0.76
     - 19, 17
   * - ``aggre_label``, imbalanced
     - 0.711, 0.736
     - 0.66, 0.63
     - 0.62, 0.61
     - 8, 11
   * - ``worse_label``, imbalanced
     - 0.924, 0.928
     - 0.90, 0.88
     - 0.74, 0.73
     - 7, 7
   * - banking77, 10% flipped; TF-IDF and ``LogisticRegression(C=10)``
     - 0.962, 0.967
     - 0.85, 0.65
     - 0.94, 0.79
     - 49, 14
   * - Adult, 10% flipped; ``HistGradientBoostingClassifier``
     - 0.761, 0.761
     - 0.54, 0.53
     - 0.79, 0.78
     -

cleanlab ranks a little better on the imbalanced labels, and is much faster on banking77. There the model
memorises its labels, so we refit it five times to a tight optimum, and use 3 GB.

The ``adult_imbalanced`` case has 10,000 rows of Adult under a logistic model, at four shares of high
incomes.

.. list-table::
   :header-rows: 1

   * - Share
     - Rows flagged, with no wrong label
     - 5% flipped: precision
     - Recall
     - A tenth of the rare class swapped: precision
     - Recall
   * - 1%
     - 39, 45
     - 0.94, 0.94
     - 0.69, 0.67
     - 0.18, 0.19
     - 0.45, 0.48
   * - 5%
     - 138, 164
     - 0.78, 0.77
     - 0.79, 0.77
     - 0.29, 0.27
     - 0.52, 0.52
   * - 20%
     - 282, 669
     - 0.40, 0.39
     - 0.75, 0.73
     - 0.31, 0.31
     - 0.60, 0.61
   * - 50%
     - 371, 896
     - 0.27, 0.26
     - 0.71, 0.70
     - 0.39, 0.39
     - 0.73, 0.74

Harmful rows, groups and new rows
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_questions.py DATA``. The ``harmful`` case flips a tenth of the labels,
drops as many rows by ``metric_influence``, and scores on rows that the choice did not see. A figure is
the gain in log-loss, as a share of what dropping the true flips gains; a mean over five seeds.

================= =========== ================
Data              All at once In four rounds
================= =========== ================
Digits            92%         96%
CIFAR-10 features 99%         100%
Adult             50%         76%
================= =========== ================

On Adult the classes overlap, so many correct rows look as harmful as flipped ones.

The ``groups`` case leaves out each of 200 groups of 100,000 x 100 rows. With its fit, ``loo_predict``
is 28 times as fast as ``cross_val_predict`` for ridge (0.45 s), and 42 times for logistic regression
(0.84 s). The largest differences are 1e-13 and 1e-3.

The ``labelling`` case starts from 50 of 2,000 CIFAR-10 images, and labels batches of 50. The figures are
test accuracy in percent, over five seeds; their standard errors are about 0.5.

=================================== ========== ========== ==========
Rule                                200 labels 300 labels 400 labels
=================================== ========== ========== ==========
Drawn by squared leverage           70.2       73.6       75.6
The top rows by leverage            69.0       72.4       74.9
Uncertainty: the least margin       70.5       73.8       75.7
Uncertainty: the least confident    69.3       72.8       75.6
At random                           69.2       73.2       74.6
=================================== ========== ========== ==========

Ten times the rows in each job
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

The ``scaling`` case: CPU seconds, over both cores, for a two-class logistic model of 50 features. At
these sizes no job adds measurably to the memory of the process.

================================================= =========== ============
Job                                               10,000 rows 100,000 rows
================================================= =========== ============
``fit``                                           0.11        1.05
``find_label_issues``                             0.01        0.10
``explain_prediction``                            0.01        0.09
``MemorableSampler.fit_resample``                 0.12        1.21
``find_flip_set`` (8 and 12 refits)               0.85        10.96
``memory_damage``, one fraction, 3 random orders  0.95        8.44
================================================= =========== ============

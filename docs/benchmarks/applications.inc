Jobs
----

``python examples/benchmarks/bench_applications.py DATA``.

Damage and pruning
~~~~~~~~~~~~~~~~~~

The ``damage`` case: an MLP 784-100-10 on all of MNIST, retrained from scratch for as many steps as 5
epochs of all the rows. Each figure is the test error in percent, as a mean of three runs. Where a
cell has three, the rows were ranked by residual / leverage / lambda.

.. list-table::
   :header-rows: 1
   :widths: 40 30 30

   * - Training rows
     - ``prior_precision=20``
     - ``prior_precision=1``
   * - All
     - 2.01
     - 2.00
   * - Without a random 20%
     - 2.07
     - 2.08
   * - Without the most memorable 20%
     - 4.29 / 4.32 / 4.28
     - 3.67 / 3.79 / 3.77
   * - Without the least memorable 20%
     - 1.97 / 2.04 / 2.02
     - 1.92 / 1.94 / 2.00
   * - Only the most memorable 20%
     - 1.82 / 1.85 / 1.83
     - 2.02 / 2.05 / 2.03
   * - Only a random 20%
     - 3.39
     - 3.35

Removing the most memorable rows gives 2.1 times the error of removing random ones under the stronger
prior. Under the weaker one it gives 1.8 times, and ``fit`` warns that five epochs leave the
network far from its optimum.

Keeping a few rows
~~~~~~~~~~~~~~~~~~

The ``few_rows`` case fits a model on 5,000 random training rows, lets ``MemorableSampler`` keep some, and
trains the model again on those. The figures are test accuracy, or R² for California housing, as means over
five seeds. Random rows keep the classes' shares. The standard errors are at most 0.006 for coverage and
0.014 for random rows.

=========================== ===== ====== ============ ============= ======== =============
Model, and score with 5,000 Kept  Random Top leverage Weighted draw Coverage Equal weights
=========================== ===== ====== ============ ============= ======== =============
CIFAR-10 features, logistic 50    0.598  0.201        0.380         0.654    0.632
0.837                       250   0.729  0.434        0.691         0.758    0.752
\                           1,500 0.808  0.812        0.818         0.822    0.805
MNIST, MLP                  50    0.677  0.125        0.534         0.716    0.752
0.944                       250   0.830  0.425        0.784         0.845    0.857
\                           1,500 0.904  0.943        0.932         0.939    0.912
Adult, logistic             50    0.815  0.643        0.800         0.836    0.835
0.851                       250   0.830  0.825        0.825         0.846    0.847
\                           1,500 0.847  0.850        0.850         0.848    0.849
California, ridge           50    0.577  0.417        0.556         0.634
0.636                       250   0.613  0.521        0.625         0.636
\                           1,500 0.630  0.598        0.635         0.636
California, GP              50    0.597  0.138        0.519         0.620
0.746                       250   0.665  0.422        0.662         0.705
\                           1,500 0.729  0.685        0.731         0.732
=========================== ===== ====== ============ ============= ======== =============

The last column is coverage with equal weights in place of lambda. For a regressor that is the same rule.

The classifiers' test log-loss is lower with coverage than with random rows in every case but one: with
1,500 rows of Adult, both have 0.332.

Wrong labels
~~~~~~~~~~~~

``python examples/benchmarks/bench_labels.py DATA``. cleanlab gets its default score, and probabilities
from five shuffled folds of the same model. Each cell has our figure, and then cleanlab's. Precision and
recall judge the list of flagged rows. Average precision judges the ranking of all the rows.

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

The ``mnist_test_errors`` case ranks MNIST's 10,000 test images under one MLP. The 15 label errors that
Northcutt, Athalye and Mueller confirmed are all in the top 596, and five are in the top 100.

Harmful rows, groups and new rows
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_questions.py DATA``. The ``harmful`` case flips a tenth of the labels,
drops as many rows by ``metric_influence``, and scores on rows that the choice did not see. A figure is
the gain in log-loss, where 100% is what dropping exactly the flipped rows gains. It is a mean over five
seeds.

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

Both tables are for a two-class logistic model of 50 features. The first is the ``scaling`` case of
``bench_applications.py``, in CPU seconds summed over both cores. At the larger size, coverage adds 0.26 GB
to the process, and no other job adds over 0.1 GB.

================================================= =========== ============
Job                                               10,000 rows 100,000 rows
================================================= =========== ============
``fit``                                           0.10        0.85
``find_label_issues``                             0.07        0.79
``explain_prediction``                            0.02        0.10
``MemorableSampler``, a weighted draw             0.15        0.67
``MemorableSampler``, 6% by coverage              0.81        10.1
``find_flip_set`` (8 and 12 refits)               0.54        8.0
``memory_damage``, one fraction, 3 random orders  0.69        5.5
================================================= =========== ============

The second is the ``scale`` case of ``bench_questions.py``, in seconds. At the larger size,
``most_influential`` adds 0.87 GB to the process, and ``coef_se`` 0.38 GB.

================================================= ============ ==============
Call                                              100,000 rows 1,000,000 rows
================================================= ============ ==============
``most_influential``, 200 queries                 1.2          7.5
``metric_influence``, 10,000 test rows            0.02         0.21
``loo_predict``, groups of 5 rows                 0.44         3.8
``coef_se``, groups of 5 rows                     0.50         5.5
``score_rows``, as many new rows                  0.04         0.53
================================================= ============ ==============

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
from five shuffled folds of the same model. Where a cell has two figures, the second is cleanlab's. The longer
list holds the probably and the possibly wrong rows, and is the one that compares with cleanlab's.

CIFAR-10N (Wei et al., ICLR 2022) has human labels. Its rows are the 50,000 CIFAR-10 features, under a
logistic model with ``C=0.003``. "Imbalanced" thins its classes from 5,000 rows down to 250. The form of our noise
model was chosen with these labels, and Adult, in view. Adult and banking77 have a tenth of their labels flipped, and are
means over three seeds.

.. list-table::
   :header-rows: 1

   * - Data
     - Wrong, and expected
     - Probably wrong: precision / recall
     - Longer list: precision
     - Recall
     - Average precision
   * - CIFAR-10N, ``aggre_label``
     - 9.0%, 6.1%
     - 0.90 / 0.46
     - 0.74, 0.63
     - 0.66, 0.59
     - 0.782, 0.742
   * - CIFAR-10N, ``worse_label``
     - 40.2%, 30.5%
     - 0.96 / 0.67
     - 0.91, 0.90
     - 0.81, 0.76
     - 0.948, 0.924
   * - ``aggre_label``, imbalanced
     - 8.6%, 5.4%
     - 0.90 / 0.43
     - 0.73, 0.63
     - 0.68, 0.61
     - 0.774, 0.736
   * - ``worse_label``, imbalanced
     - 39.7%, 27.4%
     - 0.97 / 0.64
     - 0.93, 0.88
     - 0.76, 0.73
     - 0.947, 0.928
   * - banking77, TF-IDF and logistic
     - 10.4%, 12.2%
     - 0.84 / 0.95
     - 0.79, 0.65
     - 0.97, 0.80
     - 0.962, 0.970
   * - Adult, logistic
     - 10.1%, 10.7%
     - 0.80 / 0.52
     - 0.53, 0.52
     - 0.73, 0.71
     - 0.725, 0.725
   * - with class weights
     - 10.1%, 10.7%
     - 0.80 / 0.52
     - 0.40, 0.35
     - 0.84, 0.73
     - 0.725, 0.500
   * - Adult, histogram boosting
     - 10.1%, 9.3%
     - 0.84 / 0.56
     - 0.54, 0.53
     - 0.79, 0.78
     - 0.761, 0.761
   * - with class weights
     - 10.1%, 9.5%
     - 0.83 / 0.57
     - 0.46, 0.42
     - 0.85, 0.77
     - 0.759, 0.549

On Adult as it is, those four models call at most 0.02% of either class probably wrong. Their longer lists have
14 to 233 rows, where cleanlab's have 1,733 to 3,072.

The ``few_rows`` case has 144 samples of 60 to 500 rows, from wine quality, MNIST and CIFAR-10 features, under four
kinds of model. None of them was used to set the priors for few rows. A third of the samples are clean, a third have
5% flipped, and a third 20%. The expected shares of wrong labels are then 2%, 6% and 13%.

=============== ======== ========= ========== ========== ========
Chance          Under 1% 1% to 10% 10% to 50% 50% to 90% Over 90%
=============== ======== ========= ========== ========== ========
Its mean        0.2%     3%        22%        77%        93%
Labels wrong    0.3%     9%        21%        72%        88%
=============== ======== ========= ========== ========== ========

The ``adult_imbalanced`` case has 10,000 rows of Adult, of which 1% to 50% have high incomes, with wrong labels of two
kinds. "Probably wrong" has a precision of 0.64 to 0.88, and the average precision is from 0.015 below cleanlab's to
0.04 above. The expected count is within 30% of the true one, unless the wrong labels outnumber the rare class five
to one: then two samples of three have almost none found.

The ``mnist_test_errors`` case ranks MNIST's 10,000 test images under one MLP. The 15 label errors that
Northcutt, Athalye and Mueller confirmed are all in the top 754, and ten are in the top 100.

The ``text_speed`` case has banking77 under TF-IDF and a logistic model, with 2, 5 and 77 classes.
``find_label_issues`` takes 1.0 to 1.4 times as long as five folds of ``cross_val_predict``. Its average
precision is within 0.01 of that of the folds' own probabilities.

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
``fit``                                           0.07        0.70
``find_label_issues``                             0.23        1.6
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

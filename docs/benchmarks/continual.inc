Continual learning
------------------

``python examples/benchmarks/bench_continual.py DATA``. Each figure is a mean and a standard deviation over
seeds. The settings are at the top of the script. They were chosen with ``--validate``, which leaves the
test rows alone.

The first table has the test accuracy in percent, averaged over all the tasks after the last one is
learned. Split MNIST has 5 tasks, known at test time, and keeps 40 rows of each. Permuted MNIST has 10
tasks and one output layer, and keeps 200 rows of each. There are five seeds for coverage and for the
small random memory, and otherwise three.

=========================================== =============== ===============
Memory                                      Split           Permuted
=========================================== =============== ===============
Coverage                                    99.63 ± 0.07    95.75 ± 0.07
Highest lambda                              99.61 ± 0.05    95.43 ± 0.14
Random rows                                 99.48 ± 0.07    95.66 ± 0.11
A tenth of the size, coverage               99.15 ± 0.10    93.27 ± 0.47
The same, with equal weights for lambda     99.07 ± 0.10    93.33 ± 0.50
A tenth of the size, random rows            98.78 ± 0.29    92.83 ± 0.40
A tenth of the size, highest lambda         93.6 ± 3.9      91.8 ± 0.2
No memory and no ``anchor``                 73.4 ± 0.6      30.0 ± 4.0
Joint training on all tasks                 99.80 ± 0.02    97.19 ± 0.09
=========================================== =============== ===============

Compared on the same seeds, a small memory chosen by coverage beats a random one by 0.38 points on split
MNIST and 0.43 on permuted. The standard errors are 0.09 and 0.13. Lambda adds 0.09 and -0.06 to equal
weights, which is within the noise. Choosing by coverage adds under a tenth to the time of a run. At the
usual memory, Pan et al. published 99.3 and 94.8.

On split MNIST, ``anchor`` alone reaches 95.9 ± 2.1. The published penalty (``hold="mean", anchor=0``)
reaches 90.0 ± 1.4, or 96.9 ± 1.5 with random rows, under our training settings, which are not those of
the paper.

A stream
~~~~~~~~

A Gaussian GP on California housing, streamed in order of longitude, with 500 rows kept. The error is the
held-out RMSE in $100,000. In the first column the kernel is learned beforehand, on 500 rows, and the model
is fitted on the kept rows alone (five seeds). In the second the kernel is learned at each call, and the
model is ``estimator_``, which also has the last batch (three seeds).

=========================================== =============== ===============
Memory                                      Kernel fixed    Kernel learned
=========================================== =============== ===============
Coverage                                    0.564 ± 0.000
Drawn by leverage                           0.567 ± 0.001   0.564 ± 0.008
A reservoir sample                          0.626 ± 0.003   0.622 ± 0.010
Drawn at random, with targets reset         0.570 ± 0.002
Drawn by leverage, with the given labels    0.667 ± 0.020
The last 500 rows                           0.901
All rows, 1,000 inducing points             0.558
=========================================== =============== ===============

Most of the gain over a reservoir comes from resetting the kept rows' targets, and little from the choice of
rows. The choice matters more for a small memory. The ``small_streams`` case keeps 50 of 5,000 rows, which
come sorted by their first column, over five seeds.

================================== ============= ============= ============= ========
Model, and its test error          Coverage      Leverage      Random        All rows
================================== ============= ============= ============= ========
California GP, RMSE                0.668 ± 0.015 0.684 ± 0.016 0.700 ± 0.022 0.576
California ridge, RMSE             0.690 ± 0.001 0.691 ± 0.001 0.700 ± 0.007 0.689
Adult logistic, log-loss           0.335 ± 0.004 0.343 ± 0.008 0.343 ± 0.003 0.322
CIFAR-10 logistic, log-loss        0.752 ± 0.010 0.786 ± 0.005 0.866 ± 0.044 0.603
================================== ============= ============= ============= ========

The CIFAR-10 rows are the first 32 principal components of the features. Only there is the gain of coverage
over leverage clearly beyond the noise.

The cost of a call
~~~~~~~~~~~~~~~~~~

The ``cost`` case streams 20 synthetic batches, each as large as the memory. Times are medians over the
calls named. The pickle is the same size early and late, and no stream adds over 0.12 GB to the process.

======== ========= ========= =========== =======
Model    Rows kept Calls 4-8 Calls 16-20 Pickle
======== ========= ========= =========== =======
Logistic 200       0.09 s    0.08 s      0.46 MB
Logistic 2,000     0.66 s    0.59 s      4.47 MB
GP       200       0.09 s    0.06 s      1.19 MB
GP       2,000     0.46 s    0.49 s      2.61 MB
Network  200       0.06 s    0.05 s      0.09 MB
Network  2,000     0.34 s    0.36 s      0.49 MB
======== ========= ========= =========== =======

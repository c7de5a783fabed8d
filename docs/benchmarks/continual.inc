Continual learning
------------------

``python examples/benchmarks/bench_continual.py DATA``. Each figure is a mean and a standard deviation
over five seeds for coverage and for the small random memory, and otherwise over three. The settings are at the top of the script, and were chosen with ``--validate``, which
leaves the test rows alone.

Mean test accuracy over all tasks, after the last one. Split MNIST has 5 tasks, known at test time, and
keeps 40 rows of each. Permuted MNIST has 10 tasks and one output layer, and keeps 200 rows of each.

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

Seed by seed, a small memory chosen by coverage beats a random one by 0.38 and 0.43 points, with standard
errors of 0.09 and 0.13. Lambda adds 0.09 and -0.06 to equal weights, which is within the noise. Choosing
by coverage adds under a tenth to the time of a run. Pan et al. published 99.3 and 94.8.

On split MNIST, ``anchor`` alone reaches 95.9 ± 2.1. The published penalty (``hold="mean", anchor=0``)
reaches 90.0 ± 1.4, or 96.9 ± 1.5 with random rows, under our training settings, which are not those of
the paper.

A stream
~~~~~~~~

A Gaussian GP on California housing, streamed in order of longitude, with 500 rows kept. The error is
the held-out RMSE in $100,000. With a fixed kernel, learned
beforehand on 500 rows, the model is fitted on the 500 kept rows alone. With the kernel learned at each
call, it is ``estimator_``, which also has the last batch.

=========================================== =============== ===============
Memory                                      Kernel fixed    Kernel learned
=========================================== =============== ===============
Drawn by leverage                           0.567 ± 0.000   0.564 ± 0.008
A reservoir sample                          0.624 ± 0.002   0.622 ± 0.010
Drawn at random, with targets reset         0.570 ± 0.003
Drawn by leverage, with the given labels    0.673 ± 0.025
The last 500 rows                           0.901
All rows, 1,000 inducing points             0.558
=========================================== =============== ===============

Most of the gain comes from resetting the kept rows' targets, and little from leverage.

The cost of a call
~~~~~~~~~~~~~~~~~~

The ``cost`` case streams 20 synthetic batches, each as large as the memory. Times are medians over the
calls named. The pickle is the same size early and late, and no stream adds over 82 MB to the process.

======== ========= ========= =========== =======
Model    Rows kept Calls 4-8 Calls 16-20 Pickle
======== ========= ========= =========== =======
Logistic 200       0.07 s    0.06 s      0.47 MB
Logistic 2,000     0.80 s    0.87 s      4.47 MB
GP       200       0.07 s    0.10 s      1.19 MB
GP       2,000     0.54 s    0.56 s      2.58 MB
Network  200       0.06 s    0.06 s      0.09 MB
Network  2,000     0.43 s    0.46 s      0.49 MB
======== ========= ========= =========== =======

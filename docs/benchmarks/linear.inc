Linear models
-------------

``python examples/benchmarks/bench_linear.py DATA``. Our time always covers the fit, the leverage and
leave-one-out. The data of the ``ridge``, ``binary``, ``poisson`` and ``scaling`` cases is Gaussian, with
100 features. Ridge times are medians of 5 or 7 runs, ``binary`` and ``poisson`` of 3, and breast cancer
of 5; the rest ran once.

.. list-table::
   :header-rows: 1
   :widths: 12 48 40

   * - Case
     - Work
     - Result
   * - ``ridge``
     - 100,000 rows, against the plain fit of ``Ridge(solver="cholesky")``
     - 0.11 s. ``Ridge`` took from 0.07 to 0.21 s in different runs, so it can be twice as fast
   * - ``ridge``
     - against ``RidgeCV``
     - 2.4x to 4.5x as fast (0.27 to 0.50 s)
   * - ``ridge``
     - against statsmodels' OLS influence
     - 9x as fast (0.99 s)
   * - ``binary``
     - 100,000 rows, against statsmodels' GLM influence
     - 13.5x as fast (0.47 s against 6.3 s)
   * - ``poisson``
     - the same for ``MemorableGLM``
     - 11.8x as fast (0.56 s against 6.6 s)
   * - ``scaling``
     - ridge on 1,000,000 rows, against 100,000
     - 9.3 times as long (0.93 s against 0.10 s), and 0.28 GB beside the 0.80 GB of X
   * - ``scaling``
     - the same for two-class logistic regression
     - 9.3 times as long (5.3 s against 0.57 s), and 0.67 GB
   * - ``cifar``
     - CIFAR-10 features, ten classes, exact, against scikit-learn's 5-fold ``cross_val_predict``
     - 14.3 s against 22.6 s
   * - ``mnist``
     - all of MNIST, ten classes, exact
     - 3.1 GB for the whole process, in 81 s; accuracy 92.2% left out, 92.6% on the test set
   * - ``refined``
     - Adult, 400 rows, ``C=1e4``: leave-one-out log-loss with ``refine=True``
     - 0.4735 in 0.02 s, against 0.4742 from 400 real refits in 3.8 s. One step alone gives 0.3857, and flags 55 rows
   * - ``tuning``
     - ``C="loo"`` against ``LogisticRegressionCV`` on ten values: breast cancer
     - 0.06 s against 0.14 s; held-out log-loss 0.1382 against 0.1392
   * - ``tuning``
     - the same on Adult
     - 2.5 s against 8.4 s; held-out log-loss 0.3174 against 0.3173
   * - ``text``
     - synthetic TF-IDF, 10,000 rows, 20,000 features, 20 classes (``hessian_="diag"``)
     - 4.1 s, 0.10 GB extra

About half of ridge's time is the two matrix products that the answer needs,
one for the Gram matrix and one for the leverages.

Approximate linear Hessians
~~~~~~~~~~~~~~~~~~~~~~~~~~~

The cases ``approximations`` and ``cifar``. Each cell holds the rank correlation of leverage with the
exact one, and the error of the leave-one-out shifts, relative to their norm. The ranking survives,
but the size of the shifts does not where features are correlated.

============================================= ===== =============== ===========
Data                                          C     ``"classwise"`` ``"diag"``
============================================= ===== =============== ===========
Synthetic TF-IDF, 500 x 1,000, five classes   1     1.000, 2%       0.995, 18%
The same                                      100   1.000, 2%       1.000, 5%
MNIST pooled to 14 x 14, 3,000 rows           1     1.000, 14%      0.986, 38%
The same                                      100   1.000, 33%      0.996, 69%
CIFAR-10 features                             0.003 0.999, 21%
============================================= ===== =============== ===========

Agreement with R and SAS
~~~~~~~~~~~~~~~~~~~~~~~~

``python examples/benchmarks/bench_reference.py DATA`` compares leverage, Cook's distance, the
standardised and studentised residuals, and for least squares and SAS also DFBETA.

==================================================== ========================== ==================
Model and data                                       Reference                  Largest difference
==================================================== ========================== ==================
Least squares: stack loss, savings                   R 4.5.3                    4e-14
Logistic: vasoconstriction                           R 4.5.3                    1e-11
The same                                             SAS, printed to 4 decimals 5e-5
Poisson: warp breaks                                 R 4.5.3                    7e-13
==================================================== ========================== ==================

Gaussian processes
------------------

``python examples/benchmarks/bench_gp.py DATA``. Our times on Adult and California housing are
medians of three runs. The peers and digits ran once.

Against other libraries
~~~~~~~~~~~~~~~~~~~~~~~

Both sides have 256 inducing points. Our time covers learning the kernel, the fit and
``diagnostics()``. The SVGP is GPyTorch's usual model in float32, with learned inducing points and a
length scale that starts at the spread of the data: 40 epochs of Adam at 0.01, in batches of 1,024.
On Adult it has levelled off by then; on California housing it is still improving. Log-likelihoods
are means over held-out rows. The default start of the length scales was chosen on a validation
split of Adult's training rows.

.. list-table::
   :header-rows: 1

   * - Work
     - Ours
     - Peer
     - Result
   * - Adult, SVGP with one length scale
     - -0.3029 in 9.0 s, 0.88 GB
     - -0.3091 in 31.8 s
     - a better fit, 3.5x as fast
   * - Adult, SVGP with one per feature
     - the same
     - -0.3023 in 30.6 s
     - it reaches our fit after 18.8 s (2.1x our time), and ends just above it
   * - California, SVGP with one length scale
     - -0.8326 in 3.1 s, 0.82 GB
     - -0.8613 in 13.5 s
     - a better fit, 4.4x as fast
   * - California, SVGP with one per feature
     - the same
     - -0.8420 in 14.0 s
     - a better fit, 4.6x as fast
   * - Digits, defaults; ``GaussianProcessClassifier`` with a learned RBF kernel
     - 98.7% in 13 s
     - 98.2% in 173 s
     - 13.6x as fast

The speed ratios are to the SVGP's whole run. In three of the four cases it never reaches our
log-likelihood.

That line for digits is one shuffled split. Over five, our accuracy is 98.4% on average, from 97.6% to
98.7%, and the held-out log-loss is 0.078. The correction by leave-one-out was designed on other splits.

A GP on ten times the rows
~~~~~~~~~~~~~~~~~~~~~~~~~~

Adult, with the kernel and 256 inducing points fixed; medians of three runs. Memory is the peak of
the whole process, libraries and data included. An iteration takes 6.3x as long.

.. list-table::
   :header-rows: 1

   * - Rows
     - Fit
     - Iterations
     - Leave-one-out
     - Influence on 100 queries
     - Memory
   * - 3,256
     - 0.36 s
     - 17
     - 0.03 s
     - 0.02 s
     - 0.78 GB
   * - 32,561
     - 3.34 s
     - 25
     - 0.29 s
     - 0.28 s
     - 0.91 GB

Leave-one-out against refits
~~~~~~~~~~~~~~~~~~~~~~~~~~~~

We take 40 random rows, and ask how far each one's margin falls when it is left out. A cell has the
correlation of the formula with real refits, and then the size of its error relative to the fall.

.. list-table::
   :header-rows: 1

   * - Data
     - Kernel variance 4
     - Kernel variance 100
   * - Breast cancer, 128 points
     - 1.0000, under 1%
     - 0.9998, 3%
   * - Digits, 300 rows, 64 points
     - 0.9986, 4%
     - 0.9801, 20%
   * - The same, with the classes uncoupled
     - 0.9987, 10%
     - 0.9892, 14%

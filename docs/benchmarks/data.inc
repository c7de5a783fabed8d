The data folder
---------------

The data is not part of the project. A case reads only the files that it needs. Unless a line says
otherwise, an ``.npz`` file holds ``X_train``, ``y_train``, ``X_test`` and ``y_test``, in the original
order. The tables need a header row.

.. list-table::
   :header-rows: 1
   :widths: 34 44 22

   * - File
     - Contents
     - Source
   * - ``mnist.npz``
     - Images as uint8, 28 x 28
     - LeCun and Cortes
   * - ``mnist_test_label_errors.csv``
     - ``test_index``, and ``is_error`` = 1 where under three of five crowd workers chose the given label
     - Northcutt, Athalye and Mueller, 2021
   * - ``cifar10_images.npz``
     - The first 10,000 and 2,000 images as uint8, 32 x 32 x 3
     - Krizhevsky, 2009
   * - ``cifar10_features.npz``
     - The 384 pooled outputs of ``facebook/dinov2-small`` for every image, after a bicubic resize
       to 84 x 84 and ImageNet's normalisation
     - The same
   * - ``cifar10n_labels.npz``
     - The arrays ``clean_label``, ``aggre_label`` and ``worse_label``
     - CIFAR-10N, ICLR 2022
   * - ``tabular/adult_train.csv``, ``tabular/adult_test.csv``
     - The target is ``income``
     - Kohavi and Becker
   * - ``tabular/california_housing.csv``
     - The target is ``median_house_value``; the copy in ``ageron/handson-ml2``
     - Pace and Barry, 1997
   * - ``tabular/wine_quality.csv``
     - The target is ``quality``
     - Cortez et al., 2009
   * - ``text/banking77_train.csv``
     - The columns ``text`` and ``category``
     - Casanueva et al., 2020
   * - ``reference/``
     - ``NAME_inputs.csv`` with the target ``y``, and the per-row values that ``bench_reference.py``
       names in ``NAME_expected_R453.csv`` or ``NAME_expected_SAS.csv``
     - R's data sets; SAS values from statsmodels' tests

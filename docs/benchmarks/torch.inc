.. _torch_figures:

Any torch model
---------------

``python examples/benchmarks/bench_torch.py FOLDER --only CASE``, where the folder holds ``yardsticks/`` and ``data/``.
``from_torch`` and kronfluence 1.0.1 are both at their defaults, and get the same trained model. The defaults were
chosen on other images, texts and seeds.

The images are those of the yardstick above. The language task fine-tunes a two-layer GPT on 1,024 blocks of WikiText-2,
and measures the log-likelihood of 128 other blocks. Times are for every row's effect on every query. Two figures are
two training seeds. "Real size" is the factor on the effects that best predicts retraining on halves.

================= ============ =========== ====================== ============= ==========
``one_model``     LDS          Time        kronfluence's LDS      Its time      Real size
================= ============ =========== ====================== ============= ==========
images            0.41, 0.37   2.5, 2.3 s  0.38, 0.33             6.7, 6.3 s    0.9, 0.7
language          0.81, 0.81   9.5, 9.8 s  0.69, 0.71             26, 27 s      1.1, 1.1
================= ============ =========== ====================== ============= ==========

The process peaks at 1.0 GB for the images and 2.7 GB for the language task. Expect a model's effects to be off in size
by a factor of two or so, and by more if it was trained until its loss vanished.

.. list-table::
   :header-rows: 1
   :widths: 12 46 42

   * - Case
     - Work
     - Result
   * - ``subsets``
     - ``LocalDatamodel`` with the task's own loop; one seed
     - LDS 0.54 for the images from 8 subsets (87 s), and 0.84 for language from 4 (73 s)
   * - ``scaling``
     - the image network on 2,000 and 20,000 rows, with ``memory=2**28``
     - 2.5 s and 0.9 GB; 19 s and 1.0 GB
   * - ``facts``
     - distilgpt2 with LoRA on 500 short texts, which teach 40 invented facts. Each is asked in other words, and other
       texts hold the same names. 20 answers are invented words, and 20 are common ones.
     - The text that taught the fact is first for 16 and 9 of the queries. A token of the answer leads within it for 17
       and 18. That takes 81 s, or 4 epochs of training, and 2.5 GB. BM25 finds all the texts from the prompt with its
       answer, and none from the prompt alone.
   * - ``flipped``
     - all-MiniLM-L6-v2 with every weight fine-tuned, on 400 banking77 texts with 10% flipped; seeds 0 and 3
     - 15 s, or 3 epochs of training, and under 3 GB. The average precision of ``find_label_issues`` is 0.79 and 0.76,
       against 0.73 and 0.57 for the training loss. That of ``self_influence_`` is 0.62 and 0.72.

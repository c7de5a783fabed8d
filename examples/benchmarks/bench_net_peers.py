"""The other libraries, set up as their guides say, for bench_net.py.

Install them with ``pip install --no-deps -r requirements-net.txt`` in an environment of their own.
"""

import copy
import logging
import tempfile

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from memorable.likelihoods import Softmax


def as_dataset(X, y):
    return TensorDataset(torch.as_tensor(X), torch.as_tensor(y))


def margins(logits, y):
    classes = torch.arange(logits.shape[-1], device=logits.device)
    return Softmax(len(classes)).margin(logits, (y[:, None] == classes).to(logits.dtype))


class Kronfluence:
    """Eigenvalue-corrected Kronecker factors of the sampled Fisher matrix, in float32."""

    def __init__(self, module, X, y, batch_size, collate=None, layers=None):
        """With ``collate``, X is a list of a Hugging Face model's rows, with their labels.

        ``layers`` names the modules to track, in place of all that it supports.
        """
        from kronfluence import Analyzer, Task, prepare_model
        from kronfluence.utils.dataset import DataLoaderKwargs

        def logits_and_labels(batch, model):
            if collate is None:
                return model(batch[0]), batch[1]
            inputs = {name: each for name, each in batch.items() if name != "labels"}
            logits, labels = model(**inputs).logits, batch["labels"]
            return (logits, labels) if labels.ndim == 1 else (logits[:, :-1], labels[:, 1:])

        class CrossEntropy(Task):
            def compute_train_loss(self, batch, model, sample=False):
                logits, labels = logits_and_labels(batch, model)
                logits, labels = logits.flatten(0, -2), labels.flatten()
                if sample:
                    drawn = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
                    labels = torch.where(labels < 0, labels, drawn)
                return cross_entropy(logits, labels, reduction="sum")

            def compute_measurement(self, batch, model):
                logits, labels = logits_and_labels(batch, model)
                if labels.ndim == 1:
                    return -margins(logits, labels).sum()
                return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

            def get_influence_tracked_modules(self):
                return layers

            def get_attention_mask(self, batch):
                return None if collate is None else batch["attention_mask"]

        self.folder = tempfile.TemporaryDirectory()
        task, self.batch_size = CrossEntropy(), batch_size
        self.rows = as_dataset(X, y) if collate is None else X
        self.analyzer = Analyzer(
            "benchmark",
            prepare_model(copy.deepcopy(module), task),
            task,
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=self.folder.name,
        )
        self.analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))

    def fit(self):
        self.analyzer.fit_all_factors(
            "factors", self.rows, self.batch_size, overwrite_output_dir=True
        )

    def self_influence(self):
        self.analyzer.compute_self_scores(
            "self", "factors", self.rows, self.batch_size, overwrite_output_dir=True
        )
        return self.analyzer.load_self_scores("self")["all_modules"].numpy()

    def influence(self, X, y=None, damping=1e-8):
        from kronfluence import ScoreArguments

        self.analyzer.compute_pairwise_scores(
            "pairs",
            "factors",
            X if y is None else as_dataset(X, y),
            self.rows,
            per_device_query_batch_size=len(X),
            per_device_train_batch_size=self.batch_size,
            score_args=ScoreArguments(damping_factor=damping),
            overwrite_output_dir=True,
        )
        return self.analyzer.load_pairwise_scores("pairs")["all_modules"].numpy()


class LaplaceTorch:
    """Kronecker factors of the Gauss-Newton matrix over all weights."""

    def __init__(self, module, X, y):
        from laplace import Laplace

        self.rows = as_dataset(X, y)
        self.laplace = Laplace(copy.deepcopy(module), "classification", "all", "kron")

    def fit(self):
        self.laplace.fit(DataLoader(self.rows, batch_size=500))

    def variances(self, n_rows):
        parts = self.rows.tensors[0][:n_rows].split(10)
        return torch.cat([self.laplace._glm_predictive_distribution(x)[1] for x in parts])


def trak(module, X, y, X_test, y_test, ridges, dimension=2048):
    """dattri's TRAK from the one network: an influence matrix for each ridge."""
    from dattri.algorithm.trak import TRAKAttributor
    from dattri.task import AttributionTask

    module = copy.deepcopy(module)

    def margin(parameters, row):
        logits = torch.func.functional_call(module, parameters, row[0][None])
        return margins(logits, row[1][None])[0]

    task = AttributionTask(loss_func=margin, model=module, checkpoints=module.state_dict())
    for ridge in ridges:
        attributor = TRAKAttributor(
            task,
            lambda parameters, row: margin(parameters, row).sigmoid(),
            projector_kwargs={"proj_dim": dimension},
            regularization=ridge,
        )
        attributor.cache(DataLoader(as_dataset(X, y), batch_size=2500))
        yield attributor.attribute(DataLoader(as_dataset(X_test, y_test), 500)).T.detach().numpy()

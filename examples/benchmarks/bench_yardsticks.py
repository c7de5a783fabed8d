"""Networks with a stored retraining truth. ``DATA`` is the folder of the yardsticks.

It holds ``images.py``, which defines a narrow ResNet-9 and its training; ``loop.py``, with a plain
training loop and the LDS against the truth; and that truth. ``one_fit`` needs kronfluence.
"""

import sys
import warnings
from functools import partial
from importlib import import_module

import numpy as np
import torch
from bench_net_peers import Kronfluence
from common import peak_memory, run, timed

from memorable import LocalDatamodel, MemorableNet

warnings.filterwarnings("ignore", "The network is far|Additivity is poor")


def images(args):
    """The task, its loop, and its training rows and queries."""
    sys.path.insert(0, str(args.data))
    task, loop = import_module("images"), import_module("loop")
    return task, loop, *task.load()


def datamodel(args):
    """A default datamodel of 8 subsets, against training 8 halves in the plain loop."""
    task, loop, data, queries = images(args)
    rng, n = np.random.default_rng(0), len(data[0])
    on_device = [each.to(args.device) for each in data]
    halves = [np.flatnonzero(rng.random(n) < 0.5) for _ in range(8)]
    loop.train(task, on_device, halves[0][:100], 0)
    plain = timed(lambda: [loop.train(task, on_device, rows, 0) for rows in halves])[0]
    net = MemorableNet(
        lambda: task.build(int(torch.randint(2**31, ()))),
        optimizer=torch.optim.SGD,
        optimizer__momentum=task.MOMENTUM,
        optimizer__nesterov=True,
        optimizer__weight_decay=task.DECAY,
        lr=task.PEAK_LR,
        batch_size=task.BATCH,
        max_epochs=task.EPOCHS // 2,  # a subset takes the steps of the full fit, so a half gets 12
        augment=lambda x: task.augment(x, torch.rand(len(x), device=x.device)),
        device=args.device,
        precision=args.precision,
    )
    (X, y), (X_query, y_query) = ([each.numpy() for each in part] for part in (data, queries))
    for seed in args.seeds:
        model = LocalDatamodel(net, n_subsets=8, device=args.device, random_state=seed, verbose=0)
        with peak_memory() as peak:
            seconds = timed(partial(model.fit, X, y, X_query=X_query, y_query=y_query))[0]
        print(
            f"seed {seed}: {model.n_fits_} fits ({model.engine_}) in {seconds:.1f} s, which is "
            f"{seconds / plain:.2f}x the loop's {plain:.1f} s; {peak.total:.2f} GB; "
            f"LDS {loop.lds(task, model.weights_):.3f}",
            flush=True,
        )


def one_fit(args):
    """Scores and 200 queries for a network that the plain loop trained on all the rows."""
    task, loop, data, queries = images(args)
    (X, y), queries = ([each.numpy() for each in part] for part in (data, queries))
    for seed in args.seeds:
        module = loop.train(task, data, np.arange(len(X)), seed)
        model = MemorableNet(module, max_epochs=0, prior_precision=len(X) * task.DECAY)
        model.set_params(device=args.device, precision=args.precision)
        ours, effects = timed(lambda model=model: model.fit(X, y).influence(*queries))
        peer = Kronfluence(module, X, y, args.peer_batch)
        factors, (pairs, theirs) = timed(peer.fit)[0], timed(partial(peer.influence, *queries))
        own = timed(peer.self_influence)[0]
        print(
            f"seed {seed}: ours {ours:.1f} s, LDS {loop.lds(task, effects):.3f}; kronfluence "
            f"{factors:.1f} + {pairs:.1f} s, LDS {loop.lds(task, theirs):.3f}: "
            f"{(factors + pairs) / ours:.2f}x, or {(factors + pairs + own) / ours:.2f}x with its "
            "self-influence",
            flush=True,
        )


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--peer-batch", type=int, default=100, help="kronfluence's batch size")


if __name__ == "__main__":
    run([datamodel, one_fit], __doc__, add_arguments)

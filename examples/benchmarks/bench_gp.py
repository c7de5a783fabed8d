"""MemorableGP against GPyTorch's SVGP, scikit-learn's GP classifier, and real refits."""

import time
import warnings
from functools import partial

import gpytorch
import numpy as np
import torch
from common import load_adult, load_california, peak_memory, run, timed
from scipy.stats import norm
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from memorable import MemorableGP, UnreliableScoresWarning
from memorable.families.gp import posterior
from memorable.fit import StackPlan
from memorable.fit.outputs import QueryOutput


class SVGP(gpytorch.models.ApproximateGP):
    """GPyTorch's usual model: a constant mean, a scaled RBF kernel and learned inducing points."""

    def __init__(self, points, per_feature):
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, q))
        rbf = gpytorch.kernels.RBFKernel(ard_num_dims=points.shape[1] if per_feature else None)
        rbf.lengthscale = points.var(0).sum().sqrt()  # its default, 0.69, is far too short here
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.ScaleKernel(rbf)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def svgp_curve(X, y, X_test, y_test, classify, per_feature, args):
    """Training seconds and held-out log-likelihood after each epoch of Adam, in float32."""
    torch.manual_seed(0)
    centre, scale = (0, 1) if classify else (y.mean(), y.std())
    X, y, X_test, y_test = (
        torch.tensor(part, dtype=torch.float32, device=args.device)
        for part in (X, (y - centre) / scale, X_test, (y_test - centre) / scale)
    )
    model = SVGP(X[torch.randperm(len(X))[:256]], per_feature).to(args.device)
    likelihoods = gpytorch.likelihoods
    likelihood = likelihoods.BernoulliLikelihood() if classify else likelihoods.GaussianLikelihood()
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(X)).to(args.device)
    adam, seconds, curve = torch.optim.Adam(elbo.parameters(), lr=0.01), 0.0, []
    for _ in range(args.epochs):
        start = time.perf_counter()
        elbo.train()
        for rows in torch.randperm(len(X)).split(1024):
            adam.zero_grad()
            (-elbo(model(X[rows]), y[rows])).backward()
            adam.step()
        seconds += time.perf_counter() - start
        elbo.eval()
        with torch.no_grad():
            batches = zip(X_test.split(1024), y_test.split(1024), strict=True)
            held_out = torch.cat([likelihood.log_marginal(b, model(a)) for a, b in batches])
        curve.append((seconds, held_out.mean().item() - np.log(scale)))
    return np.array(curve)


def against_svgp(X, y, X_test, y_test, classify, args):
    likelihood = "categorical" if classify else "gaussian"
    gp = MemorableGP(likelihood=likelihood, n_inducing=256, device=args.device)
    with peak_memory() as peak:
        seconds, _ = timed(lambda: gp.fit(X, y).diagnostics(), args.repeats)
    if classify:
        ours = gp.predict_log_proba(X_test)[np.arange(len(y_test)), y_test].mean()
    else:
        ours = norm.logpdf(y_test, *gp.predict(X_test, return_std=True)).mean()
    print(f"ours: {seconds:.2f} s, log-likelihood {ours:.4f}, peak {peak.total:.2f} GB", flush=True)
    for per_feature in (False, True) if args.epochs else ():
        curve = svgp_curve(X, y, X_test, y_test, classify, per_feature, args)
        level = curve[curve[:, 1] >= ours, 0]
        print(
            f"SVGP, {'a length scale per feature' if per_feature else 'one length scale'}: "
            f"{curve[-1, 0]:.1f} s ({curve[-1, 0] / seconds:.1f}x), ends at {curve[-1, 1]:.4f}, "
            f"best {curve[:, 1].max():.4f}; reaches ours "
            + (f"after {level[0]:.1f} s" if len(level) else "never")
        )
        print("  every tenth epoch:", curve[9::10, 1].round(4), flush=True)


def adult(args):
    against_svgp(*load_adult(args.data), True, args)


def california(args):
    against_svgp(*load_california(args.data), False, args)


def digits(args):
    """Five shuffled splits; the peer, which takes minutes, runs on the first."""
    images, labels = load_digits(return_X_y=True)
    warnings.simplefilter("ignore", UnreliableScoresWarning)
    results = []
    for seed in range(5):
        X, X_test, y, y_test = train_test_split(images / 16, labels, random_state=seed)
        ours, gp = timed(partial(MemorableGP(device=args.device).fit, X, y))
        results.append([gp.score(X_test, y_test), log_loss(y_test, gp.predict_proba(X_test))])
        print(
            f"split {seed}: {ours:.1f} s; accuracy, log-loss {np.round(results[-1], 4)}", flush=True
        )
        if seed == 0 and not args.no_peer:
            peer = GaussianProcessClassifier(ConstantKernel() * RBF())
            theirs, _ = timed(partial(peer.fit, X, y))
            score, loss = peer.score(X_test, y_test), log_loss(y_test, peer.predict_proba(X_test))
            print(f"  scikit-learn: {theirs:.1f} s ({theirs / ours:.1f}x); {score:.4f}, {loss:.4f}")
    print("mean accuracy and log-loss:", np.mean(results, 0).round(4))


def scaling(args):
    """A tenth of Adult and all of it, under one frozen prior."""
    X, y, X_test, _ = load_adult(args.data)
    tuned = MemorableGP(n_inducing=256, device=args.device).fit(
        X[: len(X) // 10], y[: len(X) // 10]
    )
    gp, per_iteration = MemorableGP(device=args.device, **tuned.frozen_params()), []
    warnings.simplefilter("ignore", UnreliableScoresWarning)
    for n in (len(X) // 10, len(X)):
        with peak_memory() as peak:
            fit, _ = timed(lambda n=n: gp.fit(X[:n], y[:n]), args.repeats)
        per_iteration.append(fit / gp.n_iter_)
        loo, _ = timed(lambda: gp.loo_predict("predict_proba"), args.repeats)
        influence, _ = timed(lambda: gp.influence(X_test[:100]), args.repeats)
        print(
            f"{n} rows: fit {fit:.2f} s in {gp.n_iter_} iterations, peak {peak.total:.2f} GB; "
            f"leave-one-out {loo:.3f} s; influence on 100 queries {influence:.3f} s"
        )
    print(f"time per iteration: {per_iteration[1] / per_iteration[0]:.1f}x")


def stacked(args):
    """Subsets of 200 candidates, trained together and one by one."""
    X_digits, y_digits = load_digits(return_X_y=True)
    for name, (X, y), params, n_subsets in (
        ("breast cancer", load_breast_cancer(return_X_y=True), {}, 32),
        ("digits", (X_digits[:700], y_digits[:700]), {"n_inducing": 128}, 16),
        ("diabetes", load_diabetes(return_X_y=True), {"likelihood": "gaussian"}, 128),
    ):
        X, queries, y, _ = train_test_split(X, y, test_size=100, random_state=0)
        gp = MemorableGP(device=args.device, **params).fit(X, y)
        masks = np.random.default_rng(0).random((n_subsets, 200)) < 0.5
        plan = StackPlan(gp._fit, np.arange(200), 0.5, queries, torch.device(args.device))
        weights = np.c_[masks, np.ones((n_subsets, len(X) - 200))]

        def together(gp=gp, plan=plan, masks=masks):
            stack = gp._fit.trainer.stack(plan)
            parts = np.split(masks, range(stack.best_size, len(masks), stack.best_size))
            return torch.cat([stack.train(part, np.zeros(len(part), int)) for part in parts])

        def loop(gp=gp, plan=plan, weights=weights):
            return torch.stack([gp._fit.refit(w).latent(plan.queries) for w in weights])

        (fast, ours), (slow, refits) = timed(together), timed(loop)
        gp.set_params(tol=1e-4).fit(X, y)
        loose, _ = timed(loop)
        print(
            f"{name}: {n_subsets / fast:.1f} models/s, {slow / fast:.1f}x the loop and "
            f"{loose / fast:.1f}x one at tol=1e-4; "
            f"latents differ by {(ours - refits).abs().max():.0e}",
            flush=True,
        )


def margin_fall(gp, output, rows, without):
    full, without = (
        each.to(gp._fit.device) for each in (gp._fit.scores.linearization.latent[rows], without)
    )
    return (output(full) - output(without))[:, 0].cpu().numpy()


def leave_one_out(args):
    """One-step shifts of the margin against refits, for 40 rows drawn at random."""
    warnings.simplefilter("ignore", UnreliableScoresWarning)
    X_digits, y_digits = load_digits(return_X_y=True)
    cancer, few_digits = load_breast_cancer(return_X_y=True), (X_digits[:300], y_digits[:300])
    coupled = posterior.MOST_COUPLED_WEIGHTS
    for name, (X, y), m in (("breast cancer", cancer, 128), ("digits", few_digits, 64)):
        rows = np.random.default_rng(0).permutation(len(X))[:40]
        for variance in (4, 100):
            gp = MemorableGP(output_scale=variance, n_inducing=m, learn_hyperparameters=False)
            gp.set_params(tol=1e-5, device=args.device).fit(X, y)
            output = QueryOutput.of(gp._fit, X[rows], y[rows], "margin")
            refits = [gp._fit.refit(1.0 * (np.arange(len(X)) != row)) for row in rows]
            true = torch.stack([each.latent(X[rows]) for each in refits])
            true = margin_fall(gp, output, rows, true.diagonal().T)
            for limit in (coupled, 0) if len(gp.classes_) > 2 else (coupled,):
                posterior.MOST_COUPLED_WEIGHTS = limit
                step = margin_fall(gp, output, rows, gp.fit(X, y)._fit.scores.loo_latent[rows])
                print(
                    f"{name}, variance {variance}{'' if limit else ', classes uncoupled'}: "
                    f"correlation {np.corrcoef(step, true)[0, 1]:.4f}, "
                    f"relative error {np.linalg.norm(step - true) / np.linalg.norm(true):.2f}"
                )
            posterior.MOST_COUPLED_WEIGHTS = coupled


def add_arguments(parser):
    parser.add_argument("--no-peer", action="store_true", help="skip scikit-learn's GP")
    parser.add_argument("--epochs", type=int, default=40, help="of the SVGP")
    parser.add_argument("--repeats", type=int, default=3, help="of the short timings")


if __name__ == "__main__":
    run([adult, california, digits, scaling, stacked, leave_one_out], __doc__, add_arguments)

"""
Learning tasks one after another
================================

A network that is trained on one task after another forgets the earlier ones.
:class:`~memorable.MemorablePast` keeps the few rows that lie nearest each task's decision boundary,
and holds the network's function on them while it learns the next task.
"""

# %%
# Four tasks stand side by side in the plane. Each has the same two classes, and each calls for a
# boundary of its own. The network sees one task at a time, and never returns to an earlier one.

import matplotlib.pyplot as plt
import numpy as np

from memorable import MemorableNet, MemorablePast

rng = np.random.default_rng(0)
tasks = []
centres = [(-3, -0.4), (-1, 0.4), (1, -0.4), (3, 0.4)]
for centre, angle in zip(centres, np.radians([125, 65, 115, 65]), strict=True):
    y = np.arange(200) % 2
    offset = 0.6 * np.outer(2 * y - 1, [np.cos(angle), np.sin(angle)])
    tasks.append((centre + offset + 0.25 * rng.normal(size=(200, 2)), y))

net = MemorableNet(
    hidden_layer_sizes=(64, 64), standardize=False, prior_precision=0.3, max_epochs=300, lr=0.01
)
learners = {
    "No memory": MemorablePast(net, memory_size=0, anchor=0, random_state=0),
    "40 rows kept": MemorablePast(net, memory_size=40, anchor=0, tau=10, random_state=0),
}

# %%
# One call to ``partial_fit`` is one task. ``memory_`` holds the kept rows, which are circled. As
# tasks arrive, the earlier ones give up rows so that the total stays at 40.

grid = np.meshgrid(np.linspace(-4.3, 4.3, 200), np.linspace(-1.9, 1.9, 80))
points = np.stack(grid, axis=-1).reshape(-1, 2)
colours = np.array(["tab:blue", "tab:orange"])
figure, axes = plt.subplots(4, 2, figsize=(10, 8), sharex=True, sharey=True, layout="constrained")

for column, (name, model) in zip(axes.T, learners.items(), strict=True):
    for number, (ax, (X, y)) in enumerate(zip(column, tasks, strict=True), start=1):
        model.partial_fit(X, y)
        X_seen, y_seen = map(np.concatenate, zip(*tasks[:number], strict=True))

        logit = model.decision_function(points).reshape(grid[0].shape)
        ax.contourf(*grid, logit > 0, levels=[-0.5, 0.5, 1.5], colors=colours, alpha=0.1)
        ax.contour(*grid, logit, levels=[0], colors="black", linewidths=1.2)
        ax.scatter(*X_seen.T, c=colours[y_seen], s=6, alpha=0.25, linewidths=0)
        ax.scatter(*X.T, c=colours[y], s=6, linewidths=0)
        ax.scatter(*model.memory_.X.T, c=colours[model.memory_.y], s=30, edgecolors="black")
        accuracy = model.score(X_seen, y_seen)
        ax.set_title(f"{name}, after task {number}: {accuracy:.0%} right so far", fontsize=10)
        ax.set(xticks=[], yticks=[])

plt.show()

# %%
# Without a memory, the boundary swings to suit each new task. With one, it stays put where the
# earlier tasks were, and bends only where the new task needs it to.
#
# ``anchor=0`` leaves the work to the memory. By default the weights are held too, which helps when
# there are many features; see the :doc:`guide </guide/continual>`.

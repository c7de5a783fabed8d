"""
Can I analyse a network that I trained myself?
==============================================

Yes: give :class:`~memorable.MemorableNet` the trained module and ``max_epochs=0``. It changes no
weight, and only scores the rows.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from memorable import MemorableNet
from memorable.plotting import ExplanationDisplay, ImageGridDisplay

# %%
# A small convolutional network, and an ordinary training loop.

X, y = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32).reshape(-1, 1, 8, 8)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)

torch.manual_seed(0)
module = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))
weight_decay, n_epochs = 1e-3, 60
optimizer = torch.optim.Adam(module.parameters(), lr=0.01, weight_decay=weight_decay)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_epochs)
images, labels = torch.from_numpy(X_train), torch.from_numpy(y_train)
for _ in range(n_epochs):
    for batch in torch.randperm(len(images)).split(128):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimizer.step()
    schedule.step()

# %%
# Tell it the penalty
# -------------------
# The scores need the prior that the network was trained under. With a mean cross-entropy, its
# precision is the weight decay times the number of rows. If you do not know it, or used AdamW, pass
# ``prior_precision="evidence"``.

model = MemorableNet(module, max_epochs=0, prior_precision=weight_decay * len(X_train))
model.fit(X_train, y_train)
print(f"Test accuracy {model.score(X_test, y_test):.3f}, Hessian {model.hessian_!r}")

ImageGridDisplay.from_estimator(model, criterion="leverage")

# %%
# Explain a mistake
# -----------------
# These are the training images that push the network towards its wrong answer, and away from it.
# Memory damage and flip sets retrain, so they need ``MemorableNet`` to do the training.

predicted = model.predict(X_test)
row = np.flatnonzero(predicted != y_test)[0]
display = ExplanationDisplay.from_estimator(
    model, query=X_test[row], images=X_train, query_image=X_test[row]
)
display.ax_.set_title(f"Labelled {y_test[row]}, predicted {predicted[row]}")
plt.show()

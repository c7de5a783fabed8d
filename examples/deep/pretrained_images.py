"""
A new head on a pretrained image model
======================================

The frozen ResNet-18 runs once for each image. Training, the scores and every query then share its
output. This needs ``transformers``, and downloads 45 MB.
"""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset
from transformers import AutoModelForImageClassification

from memorable import MemorableNet, explain_prediction, find_label_issues

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32).expand(-1, 3, -1, -1)
images, labels = torch.nn.functional.interpolate(images, 64), torch.tensor(digits.target)
labels[[10, 20, 30]] = 7  # three wrong labels

module = AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
)
module.resnet.requires_grad_(False)
model = MemorableNet(module, prior_precision=30, random_state=0)
model.fit(TensorDataset(images[:-1], labels[:-1]))

print(find_label_issues(model).head())
print(explain_prediction(model, query=images[-1:], k=3))

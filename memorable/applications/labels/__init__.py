"""The parts of ``find_label_issues``: held-out predictions, and the scores made of them."""

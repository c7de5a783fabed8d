"""Ridge and logistic regression: the Jacobian of a row is the row."""

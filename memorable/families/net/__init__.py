"""Neural networks: training with skorch, and the Laplace posterior around the result."""

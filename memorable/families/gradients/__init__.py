"""Effects for any torch module, from a loss for each row and a measure for each query."""

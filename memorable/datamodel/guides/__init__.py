"""The first guesses at the weights. ``contract.py`` says what one must do."""

"""The variational Gaussian process: ``f = prior mean + phi(x)' w + remainder``, ``w ~ N(0, I)``.

``phi`` holds the m whitened features of the inducing points. The variational distribution is
Gaussian, and independent over the C latent outputs.
"""

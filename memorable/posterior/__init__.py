"""The Gaussian posterior over weights: ``H`` factored once, and solved many times.

A model minimises ``sum_i s_i loss(y_i, f_i) + delta / 2 |w|^2``. With the Jacobian ``J_i`` of the
latent ``f_i``, its residual ``alpha_i`` and its curvature ``Lambda_i``,

    H = sum_i s_i J_i' Lambda_i J_i + delta I,        V_i = J_i inv(H) J_i'.

Shapes: n rows, m queries, k rows of a group, C latent outputs. Curvatures and variances are
B-by-B blocks, and residuals are ``(B, T)`` with ``B T = C``. Usually B = C and T = 1; regression
targets that share one Hessian have B = 1 and T = C.
"""

from memorable.posterior import classwise, gauss_newton, kronecker, sites, weight_space

__all__ = ["classwise", "gauss_newton", "kronecker", "sites", "weight_space"]

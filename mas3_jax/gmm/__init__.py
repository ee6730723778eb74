"""Gaussian mixtures: EM, densities and sampling, in JAX alone."""

from mas3_jax.gmm.fitting import Fit, em, fit
from mas3_jax.gmm.mixture import GaussianMixture

__all__ = ["Fit", "GaussianMixture", "em", "fit"]

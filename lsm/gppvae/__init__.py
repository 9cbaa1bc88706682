"""Any object in any view: a VAE with a Gaussian-process prior."""

"""Model training, the only package that imports torch.

Imports run in this order: recipes, cross_spectral, data, optim, networks.
"""

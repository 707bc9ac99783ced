"""Fitting a network to a data set by a recipe."""

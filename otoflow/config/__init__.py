"""Recipes, backbones and the taxonomy: typed settings that are validated once."""

"""Keras networks and their export. Importing a module of this package loads TensorFlow."""

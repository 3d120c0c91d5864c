"""The transformer's step in TensorFlow, Keras and JAX."""

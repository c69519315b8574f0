"""Checkpointing for Keras models, on TensorFlow or torch. Imported only for such a model."""

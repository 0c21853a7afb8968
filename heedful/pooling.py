"""Attention pooling: the public names."""

from heedful.model.pooling import Attention, Combiner, masked_mean, masked_softmax

__all__ = ["Attention", "Combiner", "masked_mean", "masked_softmax"]

"""Convolution and pooling, channels-last."""

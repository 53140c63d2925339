"""Turns a model's layers into quantized ones: config, then plan, then replacement, then report."""

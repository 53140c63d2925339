"""Reads and writes checkpoints. It needs transformers, which is optional, so import it where it is used."""

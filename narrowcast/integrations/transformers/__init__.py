"""What uses the private names of transformers."""

"""What uses the private names of DeepSpeed."""

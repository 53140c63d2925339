"""PEFT's LoRA on quantized layers."""

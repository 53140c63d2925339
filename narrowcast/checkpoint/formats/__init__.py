"""How each format lays out quantized weights."""

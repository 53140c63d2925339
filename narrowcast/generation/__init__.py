"""`engine.generate`: transformers' front end, around a decode step that replays as one CUDA graph."""

"""Writes a Hugging Face model as an FP8 checkpoint that vLLM and transformers load."""

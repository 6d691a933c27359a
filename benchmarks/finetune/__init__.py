"""Fine-tuning as scripts do it: padded batches, ignored prompts, gradient checkpointing and accumulation."""

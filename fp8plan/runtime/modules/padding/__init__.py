"""Runs blocks on the tokens that the attention mask leaves visible, for the policy `padding: skip`."""

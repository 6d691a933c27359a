"""Makes a reference model compute as its compiled policy model does. It compiles models, unlike `integrations`."""

"""The Dynamo backend for repeated blocks, and the FX passes that it runs. `pipeline.py` lists the passes in order."""

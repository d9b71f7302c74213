"""Diffusion models and their pipelines: recipes by component, the step schedule, and loading through diffusers."""

INDEX = "model_index.json"  # what makes a folder a pipeline

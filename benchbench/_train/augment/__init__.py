"""The augmentations that a recipe switches on."""

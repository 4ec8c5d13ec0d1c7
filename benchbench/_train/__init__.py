"""Training: recipes, the loop, augmentations and the adversarial methods."""

"""The augmentations that a recipe's [augment] table switches on."""

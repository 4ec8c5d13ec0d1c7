"""What each method does to a batch. The loop and the step know only `Plain`'s interface."""

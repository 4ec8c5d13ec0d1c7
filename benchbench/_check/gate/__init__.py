"""`benchbench gate`, which scores a model on a baseline's rows until the verdict is sure."""

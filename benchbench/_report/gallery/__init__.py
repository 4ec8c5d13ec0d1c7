"""The gallery: one HTML page of a run's failures, as the model saw them.

`failures` chooses rows, `files` reads their images, `replay` makes the model's pixels again, `cards` turns
those into the content of `page`, and `write` keeps that page within its size.
"""

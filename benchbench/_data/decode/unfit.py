"""The error for a sound image that gives no input for the model."""

from benchbench._core.errors import BenchbenchError


class UnfitImage(BenchbenchError):
    """The error for a sound image that gives no input of the model's shape or range.

    Such an image is never skipped, since leaving out all of one size or kind would bias the figures.
    The message says what to do.
    """

    def at(self, where: str) -> BenchbenchError:
        """Return the error for the user, which names the image."""
        return BenchbenchError(f"Cannot score {where}: {self}.")

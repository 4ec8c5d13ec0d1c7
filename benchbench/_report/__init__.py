"""Views of a result. They compute no figure of their own."""

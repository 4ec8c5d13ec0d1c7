"""A count of how often the evaluation loop decodes an image."""

from benchbench._data.decode import batches


def counted_decodes(monkeypatch):
    """Return a list that grows with each decode by Pillow, except those of the checks before a run."""
    decoded, decode_for = [], batches.decode_for
    monkeypatch.setattr(batches, "decode_for", lambda *given: decoded.append(1) or decode_for(*given))
    return decoded

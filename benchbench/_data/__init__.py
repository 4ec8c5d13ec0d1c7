"""Discovery of data sets, and the listing, labelling and decoding of their images.

`plan.py` finds each set (`locate.py`) and has `listing.py` turn it into an `ImageIndex`. That opens its
folders or archives (`containers`), reads its folder names (`layout.py`), picks the held-out images
(`splits.py`) and works out their classes (`labels`). The plan then narrows the index (`subsets.py`,
`sampling.py`), and `decode` turns its files into pixels.
"""

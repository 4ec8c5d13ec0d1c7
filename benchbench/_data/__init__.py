"""Discovery of data sets, and the listing, labelling and decoding of their images.

Start with `plan.py`. It locates each set (`listing`), opens its folders or archives (`containers`), works out
each image's class (`labels`) and returns an `ImageIndex`, whose files `decode` turns into pixels.
"""

"""The rules that give each image its class.

`formats.py` reads each kind of label file as rows, `columns.py` finds their names and labels, and
`label_file.py` keys them by image. `matching.py` and `metadata.py` decide whether a file serves a set.
`labeller.py` then turns each label, from there or from a folder's name, into a class.
"""

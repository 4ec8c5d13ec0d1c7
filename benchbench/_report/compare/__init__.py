"""`benchbench compare`, which sets several runs side by side.

`sources` finds the runs, `lineup` arranges them as rows, and `findings` and `groups` pair each row with the
first. `summary`, `tables`, `losses` and `plots` present the outcome, `outline` assembles a document, and
`records` writes CSV and JSON. The `paper_` modules build a paper's one table. `comparison` holds the public
class.
"""

"""Tables, plots and pages made from results.

Each report is built as a `Document` of `Table`s (`document`), which `formats` writes in any format.
"""

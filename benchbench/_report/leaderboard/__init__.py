"""`benchbench leaderboard`, which turns a folder of results into a Markdown page.

`folder` reads the files, `models` groups the results by model, `ranking` orders them, `tables` lays them out
and `page` writes the Markdown.
"""

"""`benchbench leaderboard`, which turns a folder of results into a Markdown page.

`folder` reads the files, `ranking` groups the results by model and orders them, `training` judges what a
model was trained on, and `page` lays out the tables.
"""

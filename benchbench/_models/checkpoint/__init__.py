"""A checkpoint reader that runs none of the code in the file.

`files` opens it, through `torch_files`. `entries` picks one network's weights, `keys` cleans up their keys,
and `strict_loading` puts them into a network. `metadata` collects the settings saved with them.

Another library's checkpoints need its keys in `key_layouts`, or its settings in `training_scripts`.
"""

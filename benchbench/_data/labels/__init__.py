"""The rules that give each image its class."""

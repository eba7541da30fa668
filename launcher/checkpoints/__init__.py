"""The checkpoint folder: which save a resume takes, whose job it is, and who holds it now.

A `snapshot` of the folder is judged by its `layouts`, `decide` turns that into `operations`, and `store` applies them.
"""

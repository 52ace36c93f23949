"""Opens a split's files, and describes the groups of samples that they hold.

`entries` lists what the spec wants from the files. `file_scan` looks that up in one file, and
`saved_scans` in many. `groups` makes groups of the results, with those of `side_files`, and `joins`
concatenates the groups that the spec's `join` puts together.
"""

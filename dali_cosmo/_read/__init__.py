"""Reading: turns a batch's draws into a table of hyperslabs, and copies those into memory.

In the order in which a batch meets them:

cutouts.py      what the engines call
planning/       from the draws to read tasks; `concurrency.py` says how many there should be
reader.py       reads a task, and again after a transient error
single_pass.py  one try, whose state is in `attempt.py`: a source fetches, the kernel runs, and
                the files are checked
sources/        bring each array's bytes within reach; `cache/` is the RAM behind one
kernel/         decodes and copies, with the `codecs/`

`routes.py` tells the user how an array is read, and `focus/` searches a whole field.
"""

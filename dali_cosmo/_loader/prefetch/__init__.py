"""Reads batches ahead of the training loop, and hands them over in order.

iterator.py      one pass of the loop, which asks for the batch at each cursor
through_dali.py  passes the prefetcher's batches through DALI, if they need it
prefetcher.py    keeps a queue of batches that are being made
batch.py         makes one batch on the worker threads, with the engine's writers
planner.py       chooses each batch's samples, and cuts their reading into tasks
read_ahead.py    fills the reader's buffer before the batches need it, if it has one
stager.py        does the same for a cache folder

contents.py says which arrays a batch has, and buffers.py where their memory comes from.
"""

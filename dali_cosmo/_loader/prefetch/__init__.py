"""Reads batches ahead of the training loop, and hands them over in order.

iterator.py      one pass of the loop, which asks for the batch at each cursor
through_dali.py  stands before the prefetcher, if DALI has a part in the batch
prefetcher.py    keeps a queue of batches that are being made
batch.py         makes one on the worker threads, with the engine's writers
planner.py       gives that its draws and read tasks

contents.py says which arrays a batch has, and buffers.py where their memory comes from.
"""

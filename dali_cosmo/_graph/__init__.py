"""The DALI pipeline that takes a batch to its device, and from there to the framework.

In the order in which a batch meets them:

    pinned            allocates the host memory from which a GPU copies
    records           packs a batch's small arrays into one input
    lending           lets DALI read the batch's arrays in place
    graph             builds the pipeline: its inputs, the engine's operators, and the user's
    user_transform    checks and calls the user's `transform`; `noise` seeds its random operators
    handover          lends the outputs on a GPU to the framework, through `dlpack` if need be

`cuda` wraps the driver, and `captures` keeps all our calls to it out of a CUDA graph's capture.
"""

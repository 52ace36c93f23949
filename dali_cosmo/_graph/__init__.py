"""The DALI graph: its operators, the external source, pinned memory and TensorFlow's records."""

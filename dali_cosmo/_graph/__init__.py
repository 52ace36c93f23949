"""All that touches DALI: operators, the external source, pinned memory, TensorFlow's records."""

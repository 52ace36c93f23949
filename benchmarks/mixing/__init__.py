"""What the order of a `shuffle_buffer` costs a model, beside a global shuffle."""

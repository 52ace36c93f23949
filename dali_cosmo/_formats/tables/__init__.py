"""The values of labels as columns, and the text files that hold such tables."""

"""`inspect --spec`: a first spec, from what the files declare, or else from shapes and names."""

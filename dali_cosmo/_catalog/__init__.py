"""Which samples a split has, where they are stored, and what shape they take."""

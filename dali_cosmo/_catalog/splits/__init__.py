"""Which samples belong to a split."""

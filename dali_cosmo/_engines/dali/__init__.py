"""The "dali" engine: the threads copy cutouts as stored, and DALI's operators do the rest."""

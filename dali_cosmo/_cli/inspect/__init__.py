"""`inspect`: what some files hold, and a first spec for them."""

"""A comparison of position schemes in which each is tuned alike."""

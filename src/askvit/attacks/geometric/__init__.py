"""The searches over patches, rotations and shifts, and a user's transforms."""

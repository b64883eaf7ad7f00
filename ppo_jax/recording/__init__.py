"""Recording demonstrations: who plays, and what is kept of it."""

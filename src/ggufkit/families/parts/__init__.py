"""What families are built from: the declaration, shared tables and steps, and tensor transforms."""

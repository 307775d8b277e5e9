"""Files as rows, and stored traces."""

"""What methods return, and how it is printed, drawn and stored."""
